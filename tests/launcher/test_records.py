"""What this machine remembers of a job."""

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
