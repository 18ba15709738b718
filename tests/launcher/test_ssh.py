"""`podling run --hosts` against real sshd servers."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from support.launches import Launcher, lines_of, texts_of, until
from support.namespaces import Network
from support.packages import make_dist, make_wheel

pytestmark = pytest.mark.long

HOSTS = ("alpha", "beta")
IDLE = ("sh", "-c", "setsid sleep 600 & echo up; sleep 600")
AWKWARD = ["two words", "it's", '"quoted"', "$HOME `id` $(id)", "a\nb", "", "*", "é\\n; exit"]


@pytest.fixture
def network(tmp_path_factory):
    with Network(tmp_path_factory.mktemp("network"), HOSTS) as made:
        yield made
        until(lambda: not any(made.processes(name) for name in made.addresses), 60)


@pytest.fixture
def podling(network, tmp_path):
    return Launcher(tmp_path, network.inside("hub"))


@pytest.fixture
def on_hosts(network):
    return "run", "--hosts", ",".join(HOSTS), "--ssh-config", network.config


def test_synced_code_trains_on_both_hosts(podling, network, tmp_path):
    code = tmp_path / "my code"
    (code / "data").mkdir(parents=True)
    (code / "train.py").write_text((Path(__file__).parents[1] / "support/faulty.py").read_text())
    (code / ".gitignore").write_text("/data/\n")
    (code / "data/large").write_text("stays here")
    subprocess.run(["git", "init", "-q", code], check=True)
    (tmp_path / "hosts").write_bytes(b"# two\r\nalpha\r\n\r\nbeta  # the last\r\n")
    where = "--hostfile", "hosts", "--ssh-config", network.config
    run = podling("run", *where, "--sync", code, "--", "python", "train.py", "none", "replicas")
    assert run.returncode == 0, run.stderr
    assert {("alpha", "0", "total 16.0"), ("beta", "1", "total 16.0")} < set(lines_of(run.stdout))
    assert f"1  beta  {network.addresses['beta']}" in run.stderr
    copied = network.home("beta") / "podling/my code"
    assert sorted(path.name for path in copied.iterdir()) == [".gitignore", "train.py"]


@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_words_arrive_intact_and_values_reach_no_log(podling, network, on_hosts, tmp_path, detach):
    secret = "s3cret 'of' \"mine\" $HOME"
    script = """if True:
        import json, os, pathlib, sys
        (pathlib.Path.home() / "got").write_text(json.dumps([os.environ["KEY"], sys.argv[1:]]))
        print("careless", os.environ["KEY"])
    """
    run = podling(*on_hosts, *detach, "--env", f"KEY={secret}", "python3", "-c", script, *AWKWARD)
    assert run.returncode == podling("logs", "--follow").returncode == 0
    for name in HOSTS:
        assert json.loads((network.home(name) / "got").read_text()) == [secret, AWKWARD]
    assert podling.logs().count("careless $KEY") == 2
    kept = [*tmp_path.rglob("*"), *network.folder.glob("*/home/.local/**/*")]
    assert not [path for path in kept if path.is_file() and b"s3cret" in path.read_bytes()]


def test_setup_installs_the_wheel_and_the_requirements_for_later_jobs_too(
    podling, on_hosts, tmp_path
):
    """With a small wheel of that name, since these hosts reach no index to get torch from."""
    make_dist(tmp_path / "dist")
    wheels = (
        make_wheel(tmp_path / "code", "needed"),
        make_wheel(tmp_path / "code", "torch", "2.16.0"),
    )
    (tmp_path / "code/requirements.txt").write_text("".join(f"./{it.name}\n" for it in wheels))
    command = "python", "-I", "-c", "import needed, podling; print(needed.NAME, podling.NAME)"
    for options in (("--sync", "code", "--setup", "--env", "PIP_NO_INDEX=1"), ()):
        run = podling(*on_hosts, *options, "--", *command)
        assert texts_of(run.stdout) == ["small needed small podling"] * 2, run.stderr


def test_host_keys_are_checked(podling, network, on_hosts):
    known = network.folder / "known_hosts"
    alpha = known.read_text().splitlines()[0]
    forged = alpha.replace(network.addresses["alpha"], network.addresses["beta"])
    for lines, message in (([alpha], "is not known"), ([alpha, forged], "has changed")):
        known.write_text("\n".join(lines) + "\n")
        run = podling(*on_hosts, "echo", "ran")
        assert (run.returncode, run.stdout) == (255, "")
        assert "cannot reach beta" in run.stderr
        assert f"Its host key {message}" in run.stderr


def test_an_unreachable_host_is_reported_before_anything_starts(podling, network, on_hosts):
    network.switch_off("beta")
    run = podling(*on_hosts, "--max-restarts", 3, "echo", "ran")
    assert (run.returncode, run.stdout) == (255, "")
    assert "cannot reach beta:\n  ssh: connect to host" in run.stderr


def test_a_blocked_port_is_reported_before_anything_starts(podling, network, on_hosts):
    network.ip("beta", "rule add ipproto tcp dport 4000 prohibit")
    run = podling(*on_hosts, "--port", 4000, "echo", "ran")
    assert (run.returncode, run.stdout) == (255, "")
    assert f"beta cannot reach alpha at {network.addresses['alpha']}, port 4000" in run.stderr
    assert podling(*on_hosts, "true").returncode == 0


def test_a_killed_host_ends_the_job_without_the_timeout(podling, network, on_hosts):
    process = podling.start(*on_hosts, "--timeout", 10**5, *IDLE)
    podling.await_lines("up", 2)
    network.switch_off("beta")
    run = podling.finish(process)
    assert run.returncode != 0
    assert "beta" in run.stderr.rpartition("podling: ")[2]
    assert podling.processes() == []


@pytest.mark.parametrize("fault", ["frozen", "cut off"])
def test_a_silent_host_ends_the_job_and_its_own_part(podling, network, on_hosts, fault):
    process = podling.start(*on_hosts, "--timeout", 5, *IDLE)
    podling.await_lines("up", 2)
    if fault == "frozen":
        network.signal("beta", signal.SIGSTOP)
    else:
        network.ip("hub", "link set to-beta down")
    run = podling.finish(process)
    assert run.returncode == 255
    assert "beta has not answered for 5 s" in run.stderr
    network.signal("beta", signal.SIGCONT)
    until(lambda: not podling.processes())
    network.switch_off("beta")  # sshd's own child waits minutes for the lost connection


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_the_launcher(podling, on_hosts, number):
    process = podling.start(*on_hosts, "--timeout", 10**5, *IDLE)
    podling.await_lines("up", 2)
    process.send_signal(number)
    podling.finish(process)
    until(lambda: not podling.processes())


def test_a_detached_job_outlives_the_launchers_machine(podling, network, on_hosts):
    script = "echo up; until [ -e ~/go ]; do sleep 0.1; done; echo later; sleep 600"
    name = podling(*on_hosts, "--detach", "sh", "-c", script).stdout.strip()
    podling.await_lines("up", 2)
    network.signal("hub", signal.SIGKILL)
    for host in HOSTS:
        (network.home(host) / "go").touch()
    until(lambda: texts_of(podling("logs", name).stdout) == ["later", "later", "up", "up"])
    assert podling("stop", name).returncode == 0
    assert podling.processes() == []


def test_a_detached_job_outlasts_a_lost_connection(podling, network, on_hosts):
    script = "echo up; until [ -e ~/go ]; do sleep 0.1; done; echo later"
    podling(*on_hosts, "--detach", "sh", "-c", script)
    podling.await_lines("up", 2)
    for pid in network.processes("hub"):
        if Path(f"/proc/{pid}/comm").read_text() == "ssh\n":
            os.kill(pid, signal.SIGKILL)
    for host in HOSTS:
        (network.home(host) / "go").touch()
    followed = podling("logs", "--follow")
    assert followed.returncode == 0
    assert (followed.stdout.count("| up"), followed.stdout.count("| later")) == (2, 2)
