"""What --sync copies, what it replaces on a host, and who can read a job's logs."""

import os
import subprocess

import pytest

from podling_host.base.errors import CommandError
from podling_host.launcher import syncing
from podling_host.launcher.cluster import Host
from support.launches import Launcher

FILES = {
    ".gitignore": "\ufeff.env\r\n/data/\r\n*.pt\r\n!tiny.pt\r\n!\r\nruns  \r\n",
    "lib/.gitignore": "/key.json\n!own.pt\n",
    **dict.fromkeys([".env", "data/tiny.pt", "a.pt", "lib/.env", "lib/key.json", "runs/0"], ""),
    **dict.fromkeys(["key.json", "lib/data/é.py", "lib/own.pt", "tiny.pt"], ""),
}
COPIED = [".gitignore", "key.json", "lib/.gitignore", "lib/data/é.py", "lib/own.pt", "tiny.pt"]


def write(folder, files, time=None):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        if time:
            os.utime(folder / name, (time, time))


def git(folder, *words):
    subprocess.run(["git", "-C", folder, *words], check=True, capture_output=True)


@pytest.mark.parametrize("repositories", [[], ["code"], ["code", "code/lib"], ["."]], ids=str)
def test_gitignore_applies_in_a_repository_or_none(tmp_path, repositories):
    write(tmp_path / "code", FILES)
    write(tmp_path, {".gitignore": "code\n"})
    for folder in repositories:
        git(tmp_path / folder, "init")
    assert sorted(syncing.code_files(tmp_path / "code")) == COPIED


def test_gitignore_applies_without_git(tmp_path, monkeypatch):
    write(tmp_path, FILES)
    monkeypatch.setenv("PATH", "")
    assert sorted(syncing.code_files(tmp_path)) == COPIED
    (tmp_path / ".gitignore").write_text(".env\n", "utf-16")
    with pytest.raises(CommandError, match="Save it as UTF-8"):
        syncing.code_files(tmp_path)


def test_a_repository_adds_its_own_rules_and_what_it_tracks(tmp_path):
    write(tmp_path, FILES | {"runs/1": ""})
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "runs/1")
    write(tmp_path, {".git/info/exclude": "/key.json\n"})
    assert syncing.code_files(tmp_path).keys() == {*COPIED, "runs/1"} - {"key.json"}


def test_a_hosts_newer_files_stay_unless_they_are_our_own_copies(tmp_path, monkeypatch):
    code, there = tmp_path / "code", tmp_path / "home/podling/it's"
    monkeypatch.setenv("HOME", str(tmp_path / "home"))

    def sync():
        return syncing.copy(syncing.code_files(code), "podling/it's", [Host("a", ("sh", "-c"))])

    write(code, {"run.sh": "second", "model.pt": "rehearsal", "old": "new", "same": ""}, time=2000)
    (code / "run.sh").chmod(0o755)
    (code / "link").symlink_to("run.sh")
    os.link(code / "model.pt", code / "twin.pt")
    write(there, {"model.pt": "result", "same": "", "only there": ""}, time=3000)
    write(there, {"old": "old"}, time=1000)
    assert sync() == {"a": ["model.pt"]}

    write(code, {"run.sh": "first"}, time=1000)
    write(there, {"old": "result"})
    assert sync() == {"a": ["model.pt", "old"]}
    assert {it.name: it.read_text() for it in there.iterdir()} == {
        **{"run.sh": "first", "link": "first", "twin.pt": "rehearsal"},
        **{"model.pt": "result", "old": "result", "same": "", "only there": ""},
    }
    assert (there / "link").is_symlink()
    assert os.access(there / "run.sh", os.X_OK)


@pytest.mark.long
@pytest.mark.parametrize("detach", [[], ["--detach"]])
def test_logs_are_their_owners_alone(tmp_path, detach):
    write(tmp_path, {"logs/host0.log": "of an earlier job\n"})
    podling = Launcher(tmp_path)
    run = podling("run", "--simulate", "1x1", "--log-dir", "logs", *detach, "--", "echo", "private")
    assert run.returncode == podling("logs", "--follow").returncode == 0, run.stderr
    logs = [*tmp_path.glob("logs/*"), *tmp_path.glob(".local/state/podling/hosts/*/*")]
    assert [it.stat().st_mode & 0o777 for it in logs] == [0o600] * (2 + len(detach))
