"""Unpacks a tar from standard input into a folder, and prints the files that it leaves alone."""

from __future__ import annotations

import filecmp
import json
import os
import shutil
import sys
import tarfile
from pathlib import Path

KEPT = "podling keeps "


def _stamp(path: Path) -> list[int]:
    status = path.lstat()
    return [status.st_mtime_ns, status.st_size]


def _extract(tar: tarfile.TarFile, member: tarfile.TarInfo, to: Path) -> None:
    if member.issym():
        to.symlink_to(member.linkname)
    else:
        with open(os.open(to, os.O_WRONLY | os.O_CREAT, member.mode & 0o777), "wb") as file:
            shutil.copyfileobj(tar.extractfile(member), file)  # type: ignore[arg-type, misc]
    os.utime(to, (member.mtime, member.mtime), follow_symlinks=False)


def _are_equal(one: Path, other: Path) -> bool:
    if one.is_symlink() and other.is_symlink():
        return os.readlink(one) == os.readlink(other)
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _may_replace(path: Path, new: Path, copied: list[int] | None) -> bool:
    if not os.path.lexists(path):
        return True
    if path.is_dir() and not path.is_symlink():
        return False
    # What an earlier copy has put there is no result, so code can go back to an older version.
    return _stamp(path) == copied or _stamp(path)[0] <= _stamp(new)[0] or _are_equal(path, new)


def unpack(folder: Path, ledger: Path | None) -> None:
    """`ledger` keeps the time and size that each file was given."""
    copied = json.loads(ledger.read_text()) if ledger and ledger.exists() else {}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tarfile.open(fileobj=sys.stdin.buffer, mode="r|gz") as tar:
            for member in tar:
                path = folder / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                new = path.with_name(f".podling-{os.getpid()}.partial")
                try:
                    _extract(tar, member, new)
                    if _may_replace(path, new, copied.get(member.name)):
                        copied[member.name] = _stamp(new)
                        new.replace(path)
                    else:
                        print(f"{KEPT}{json.dumps(member.name)}")
                finally:
                    new.unlink(missing_ok=True)
    finally:
        if ledger:
            ledger.parent.mkdir(0o700, parents=True, exist_ok=True)
            partial = ledger.with_name(f".{os.getpid()}.partial")
            partial.write_text(json.dumps(copied))
            partial.replace(ledger)


def main(folder: str, ledger: str | None) -> None:
    """Both are under the home."""
    try:
        unpack(Path.home() / folder, Path.home() / ledger if ledger else None)
    except (OSError, tarfile.TarError) as error:
        sys.exit(str(error))
