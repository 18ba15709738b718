"""What this machine remembers of a job."""

import fcntl
from types import SimpleNamespace

from podling_host.launcher import records
from podling_host.launcher.local import ThisMachine
from podling_host.launcher.records import Record


def test_a_job_of_another_release_says_what_it_leaves(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record = Record.create(ThisMachine(), None, is_detached=True)
    record.release()
    assert capsys.readouterr().err == ""
    (record.folder / "cluster.pickle").write_bytes(b"cpodling_host.gone\nCluster\n.")
    record.release()
    assert f"{ThisMachine()} is left as it is" in capsys.readouterr().err


def test_a_supervisor_that_has_only_just_taken_the_lock_is_found(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    record = Record.create(ThisMachine(), None, is_detached=False)
    meanwhile = SimpleNamespace(sleep=lambda _: record.update(supervisor=1234))
    monkeypatch.setattr(records, "time", meanwhile)
    with (record.folder / "lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert record.supervisor() == 1234
    assert record.supervisor() is None
