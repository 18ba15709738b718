"""Local files that appear whole or not at all."""

import errno
import os

import pytest

from podling import Plan
from podling_host.base import atomic


def test_a_private_file_is_private_while_it_is_replaced(tmp_path):
    (path := tmp_path / "secret").touch(0o600)
    with atomic.write(path) as file:
        file.write(b"new")
        assert {it.stat().st_mode & 0o777 for it in tmp_path.iterdir()} == {0o600}
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"new", 0o600)


def test_a_link_that_the_user_names_stays_a_link(tmp_path):
    (link := tmp_path / "link").symlink_to(target := tmp_path / "target")
    with atomic.write_through(link) as file:
        file.write(b"new")
    assert (link.is_symlink(), target.read_bytes()) == (True, b"new")


def test_a_pipe_that_the_user_names_is_written_to():
    reader, writer = os.pipe()
    with atomic.write_through(f"/dev/fd/{writer}") as file:  # as a shell's >(...) names one
        file.write(b"new")
    os.close(writer)
    with open(reader, "rb") as pipe:
        assert pipe.read() == b"new"


def test_a_full_disk_leaves_the_older_plan(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    Plan(fsdp=2).save(path := tmp_path / "plan.json")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"plan\.json"):
        Plan(fsdp=4).save(path)
    assert (Plan.load(path), list(tmp_path.iterdir())) == (Plan(fsdp=2), [path])
