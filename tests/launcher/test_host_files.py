"""How hosts are named."""

import pytest

from podling_host.base.errors import CommandError
from podling_host.launcher import ssh

TEXT = "# the pod\n\nalpha  # first\n  me@beta:2222 address=10.0.0.2\n[::1] slots=4\n"


@pytest.fixture(autouse=True)
def _ssh_is_installed(monkeypatch):
    monkeypatch.setattr(ssh.shutil, "which", lambda name: name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_host_file_as_any_editor_saves_it(tmp_path, encoding, ending):
    path = tmp_path / "hosts"
    path.write_bytes(TEXT.replace("\n", ending).encode(encoding))
    alpha, beta, third = ssh.from_file(path).hosts()
    assert (alpha.name, alpha.address, alpha.shell[-2:]) == ("alpha", None, ("--", "alpha"))
    assert (beta.address, beta.shell[2:6]) == ("10.0.0.2", ("-p", "2222", "-l", "me"))
    assert third.shell[-1] == "::1"
    assert "StrictHostKeyChecking=yes" in alpha.shell


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("# nothing\n", "must name 1 to 4096 hosts, not 0"),
        ("a\n-oProxyCommand=x\n", "line 2: expected"),
        ("a;reboot", "line 1: expected"),
        ("a b", "line 1: expected"),
        ("a:99999", "line 1: expected"),
        ("a\nb\nA", "line 3: A is named twice"),
        ("a\n" * 2**20, "larger than 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_host_file_is_refused(tmp_path, text, message):
    (tmp_path / "hosts").write_text(text)
    with pytest.raises(CommandError, match=message):
        ssh.from_file(tmp_path / "hosts")
