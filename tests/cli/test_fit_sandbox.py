"""What a script can and cannot do under `podling fit`. These scripts need no PyTorch."""

import contextlib
import os
import socket
import ssl
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import trustme

from podling.dry_run.journal import Settings
from podling_cli.fit.command import fit
from podling_host.base.errors import CommandError
from podling_host.storage import gcs, urls
from support.isolation import needs_isolation, snapshot
from support.launches import until

pytestmark = needs_isolation
FIT = [sys.executable, "-m", "podling_cli", "fit", "--target", "v5e-1", "--"]
# No capability is left, even to root, and the host's mounts are locked as they are for any user.
AS_A_USER = ["unshare", "--map-user=4321", "--map-group=4321"]


@pytest.fixture
def project(tmp_path, monkeypatch):
    folder = tmp_path / "a, b:c"
    for name in ("out/step-9000.pt", "old/step-1.pt", "train.log", "last.pt", "data/rows"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("real\n")
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.chdir(folder)
    for name in [it for it in os.environ if it.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return folder


def shown(error):
    return [line[4:] for line in str(error).splitlines() if line.startswith("  | ")]


def shell(script, launcher=()):
    run = subprocess.run([*launcher, *FIT, "sh", "-ec", script], capture_output=True, text=True)
    assert "never used an xla device" in run.stderr, run.stderr
    return shown(run.stderr)


def python(code, **options):
    with pytest.raises(CommandError, match="never used an xla device") as raised:
        fit([sys.executable, "-c", code], Settings("v5e-1"), **options)
    return shown(raised.value)


@pytest.mark.parametrize("launcher", [[], AS_A_USER], ids=["as is", "a user"])
def test_a_script_sees_its_own_changes_and_nobody_else_does(project, launcher):
    before = snapshot(project.parent)
    script = """
        rm -r out; mkdir out; echo new > out/step-1.pt; ls out
        echo more >> train.log; cat train.log
        echo new > last.tmp; mv last.tmp last.pt; cat last.pt
        mv old older; cat older/step-1.pt
        chmod 0 data/rows data; ln -s "$PWD/last.pt" out/link; chmod 500 out
        echo outside > ../beside; cat ../beside
        mktemp > /dev/null
    """
    assert shell(script, launcher) == ["step-1.pt", "real", "more", "new", "real", "outside"]
    assert snapshot(project.parent) == before


@pytest.mark.long
def test_a_user_is_told_what_the_sandbox_cannot_do(project):
    script = [sys.executable, "-c", "import os; os.rename('old', 'older')"]
    run = subprocess.run([*AS_A_USER, *FIT, *script], capture_output=True, text=True)
    assert run.returncode == 2
    assert "cannot rename an older folder. Use shutil.move" in run.stderr


def test_a_user_with_a_disk_mounted_in_the_project(project):
    before = snapshot(project.parent)
    mount = 'mount --bind old data && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *AS_A_USER]
    script = "rm data/step-1.pt out/*; echo new | tee data/new > train.log; cat data/* train.log"
    assert shell(script, launcher) == ["new", "new"]
    assert snapshot(project.parent) == before


@pytest.mark.long
def test_a_temporary_folder_that_cannot_hold_an_overlay(project):
    layers = "lowerdir=old,upperdir=out,workdir=data,userxattr"
    mount = f'mount -t overlay -o {layers} overlay "$TMPDIR" && exec "$@"'
    launcher = ["unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh", *AS_A_USER]
    assert shell("echo new > last.pt; cat last.pt", launcher) == ["new"]
    assert (project / "last.pt").read_text() == "real\n"


def test_refuses_where_there_is_no_isolation(project):
    forbid = 'echo 0 > /proc/sys/user/max_mnt_namespaces && exec "$@"'  # in this namespace only
    launcher = ["unshare", "--map-root-user", "sh", "-c", forbid, "sh"]
    run = subprocess.run([*launcher, *FIT, "rm", "last.pt"], capture_output=True, text=True)
    assert run.returncode == 2
    assert "cannot isolate it from your files (unshare: unshare failed" in run.stderr
    assert (project / "last.pt").exists()


def test_refuses_without_unshare(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    with pytest.raises(CommandError, match=r"cannot isolate .*unshare: No such file"):
        fit(["/bin/rm", "last.pt"], Settings("v5e-1"))
    assert (project / "last.pt").exists()


@pytest.mark.long
def test_a_daemon_does_not_outlive_a_dry_run_that_is_killed(project):
    def sleepers():
        found = []
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                found += [path] * (path.read_bytes() == f"sleep\0{seconds}\0".encode())
        return found

    seconds = f"600.{os.getpid()}"
    with subprocess.Popen([*FIT, "sh", "-c", f"setsid sleep {seconds} & wait"]) as command:
        until(sleepers)
        command.kill()
    until(lambda: not sleepers())


def test_a_script_has_its_own_loopback_and_no_other_socket(project):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(socket.AF_UNIX) as unix:
        unix.bind("service")
        unix.listen()
        code = f"""if True:
            import socket
            own = socket.create_server(("", 0))
            print(socket.socket().connect_ex((socket.gethostname(), own.getsockname()[1])) == 0)
            print(socket.socket().connect_ex({tcp.getsockname()}) == 0)
            print(socket.socket(socket.AF_UNIX).connect_ex("service") == 0)
        """
        assert python(code) == python(code, network=True) == ["True", "False", "False"]


class Website(SimpleHTTPRequestHandler):
    def log_request(self, *_):
        words = self.command, self.path, *self.headers.get_all("Authorization", ())
        self.server.requests.append(" ".join(words))

    def do_POST(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(self.rfile.read(int(self.headers["Content-Length"])))


@pytest.fixture(params=["http", "https"])
def website(request, project, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Website) as server:
        server.url, server.requests = f"{request.param}://127.0.0.1:{server.server_port}", []
        if request.param == "https":
            authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            authority.issue_cert("127.0.0.1").configure_cert(context)
            authority.cert_pem.write_to_path(project / "ca.pem")
            monkeypatch.setenv("SSL_CERT_FILE", str(project / "ca.pem"))
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_server_is_read_only_if_it_is_allowed_at_all(website, monkeypatch):
    query = "/api/datasets/me/rows/paths-info/main"
    code = f"""if True:
        from urllib.request import Request, urlopen

        for method, path, body in [
            ("GET", "/last.pt", None),
            ("POST", "{query}", b"paths=a"),
            ("POST", "/api/models/me/model/commit/main", b"new"),
            ("PUT", "/last.pt", b"new" * 2**20),
            ("DELETE", "/last.pt", None),
        ]:
            try:
                request = Request("{website.url}" + path, body, method=method)
                print(urlopen(request).read().decode().strip())
            except OSError as error:
                print(getattr(error, "code", "unreachable"))
    """
    assert python(code) == ["unreachable"] * 5
    assert python(code, network=True) == ["real", "paths=a", "405", "405", "405"]
    assert website.requests == ["GET /last.pt", f"POST {query}"]
    if website.url.startswith("https"):  # the script cannot check the server, so the proxy must
        monkeypatch.delenv("SSL_CERT_FILE")
        assert python(code, network=True)[0] == "424"


def test_buckets_are_read_only(project, bucket):
    urls.write(f"{bucket.url}/last.pt", b"real")
    bucket.requests.clear()
    code = f"""if True:
        import fsspec, logging
        logging.disable()
        fs, path = fsspec.url_to_fs("{bucket.url}/last.pt")
        changes = fs.rm, lambda it: fs.pipe(it, b"new"), lambda it: fs.open(it, "wb").close()
        for attempt in (fs.cat_file, *changes, lambda it: fs.mv(it, it + ".old")):
            try:
                print(attempt(path))
            except Exception as error:
                print("refused", "--network" in str(error))
    """
    assert python(code)[0] == "refused True"
    assert bucket.requests == []
    assert python(code, network=True) == ["b'real'", *["refused False"] * 4]
    assert {it.split()[0] for it in bucket.requests} == {"GET"}
    assert urls.read(f"{bucket.url}/last.pt") == b"real"


@pytest.mark.parametrize("website", ["http"], indirect=True)
def test_only_requests_for_cloud_storage_get_the_users_credentials(website, monkeypatch):
    from google.oauth2.credentials import Credentials

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", website.url)
    monkeypatch.setattr(gcs, "token", lambda: Credentials("secret"))
    code = f"""if True:
        import os, urllib.request
        for server in (os.environ["STORAGE_EMULATOR_HOST"], "{website.url}"):
            urllib.request.urlopen(server + "/last.pt")
    """
    python(code, network=True)
    assert website.requests == ["GET /last.pt Bearer secret", "GET /last.pt"]
