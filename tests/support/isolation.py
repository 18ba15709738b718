"""For the tests of `podling fit`, which refuses to run without namespaces."""

import subprocess

import pytest

needs_isolation = pytest.mark.skipif(
    subprocess.call("unshare --map-root-user --mount true", shell=True) != 0,
    reason="this host allows no user namespace",
)


def snapshot(folder):
    return {it: (it.lstat().st_mode, it.is_file() and it.read_bytes()) for it in folder.rglob("*")}
