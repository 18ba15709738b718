"""Copies files to the hosts, as a tar through each one's shell."""

import codecs
import contextlib
import json
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

from pathspec import GitIgnoreSpec

from podling_host.base.errors import CommandError
from podling_host.launcher import link
from podling_host.launcher.agent import unpacking
from podling_host.launcher.agent_pool import UnreachableError
from podling_host.launcher.cluster import Host

_MOST_BYTES = 2 << 30
_SECONDS_TO_COPY = 3600
_LEDGERS = ".local/state/podling/synced"
_LEFT_OUT = {".git", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache"}


def destination(folder: Path) -> str:
    """Under a host's home."""
    return f"podling/{folder.resolve().name}"


def _ask_git(folder: Path, *flags: str) -> set[Path]:
    command = ["git", "ls-files", "-z", *flags]
    try:
        listing = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return set()
    return {folder / os.fsdecode(name) for name in listing.split(b"\0") if name}


def _patterns(folder: Path) -> GitIgnoreSpec:
    try:
        text = (folder / ".gitignore").read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise CommandError(f"--sync cannot tell which files to leave out: {error}") from None
    if b"\0" in text:
        raise CommandError(f"--sync cannot read {folder}/.gitignore. Save it as UTF-8.")
    patterns = GitIgnoreSpec([])
    for line in text.splitlines():
        with contextlib.suppress(ValueError):  # git passes over a malformed one too
            patterns += GitIgnoreSpec.from_lines([os.fsdecode(line)])  # as names are
    return patterns


class _Ignored:
    """Each .gitignore applies with or without git, which adds a repository's other rules and the
    files that it tracks in spite of them."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._patterns: dict[Path, GitIgnoreSpec] = {}
        self._ignored: set[Path] = set()
        self._tracked: set[Path] = set()

    def enter(self, folder: Path, names: list[str]) -> None:
        if ".gitignore" in names:
            self._patterns[folder] = _patterns(folder)
        if folder == self._root or ".git" in names:
            flags = "--others", "--ignored", "--exclude-standard", "--directory"
            self._ignored |= _ask_git(folder, *flags) - {self._root}
            self._tracked |= {it for path in _ask_git(folder) for it in (path, *path.parents)}

    def __contains__(self, path: Path) -> bool:
        if path in self._tracked:
            return False
        slash = "/" if path.is_dir() and not path.is_symlink() else ""
        for folder in (it for it in path.parents if it in self._patterns):  # the nearest decides
            found = self._patterns[folder].check_file(f"{path.relative_to(folder)}{slash}")
            if found.include is not None:
                return found.include or path in self._ignored
        return path in self._ignored


def _walk(root: Path) -> Iterator[Path]:
    ignored = _Ignored(root)
    for parent, folders, files in os.walk(root):
        if "pyvenv.cfg" in files:  # a virtual environment works only where it was made
            folders.clear()
            continue
        ignored.enter(Path(parent), [*folders, *files])
        folders[:] = [
            it for it in sorted({*folders} - _LEFT_OUT) if Path(parent, it) not in ignored
        ]
        paths = [Path(parent, name) for name in (*sorted({*files} - _LEFT_OUT), *folders)]
        yield from (it for it in paths if (it.is_file() or it.is_symlink()) and it not in ignored)


def code_files(folder: Path) -> dict[str, Path]:
    """By their names on a host. What git ignores is left out."""
    folder, files, size = folder.resolve(), {}, 0
    for path in _walk(folder):
        files[str(path.relative_to(folder))] = path
        size += path.lstat().st_size
        if size > _MOST_BYTES:
            raise CommandError(
                f"--sync copies at most 2 GiB, but {folder} holds more. Name the folder of the "
                "code alone, or list data and checkpoints in .gitignore; data belongs in a bucket."
            )
    return files


def _pack(files: Mapping[str, Path], to: IO[bytes], follow: bool) -> None:
    with tarfile.open(fileobj=to, mode="w:gz", compresslevel=1, dereference=follow) as tar:
        for name, path in files.items():
            tar.inodes.clear()  # type: ignore[attr-defined]  # no hard link to a file that is kept
            tar.add(path, name, recursive=False)


def copy(
    files: Mapping[str, Path], folder: str, hosts: list[Host], is_code: bool = True
) -> dict[str, list[str]]:
    """Files that are only there, or newer there, stay: they may be the job's results. Returns the
    latter, by host."""
    ledger = f"{_LEDGERS}/{Path(folder).name}.json" if is_code else None
    program = f"{Path(unpacking.__file__).read_text()}\nmain({folder!a}, {ledger!a})"
    kept: dict[str, list[str]] = {}

    def send(host: Host) -> str | None:
        with open(archive.name, "rb") as data:
            try:
                done = subprocess.run(
                    link.python_command(host),
                    stdin=data,
                    capture_output=True,
                    timeout=_SECONDS_TO_COPY,
                )
            except subprocess.TimeoutExpired:
                return f"copying to {host.name} has taken more than an hour"
        lines = done.stdout.decode(errors="replace").splitlines()
        if names := [it.partition(unpacking.KEPT)[2] for it in lines if unpacking.KEPT in it]:
            kept[host.name] = list(map(json.loads, names))
        stderr = done.stderr.decode(errors="replace").strip()
        return f"cannot copy to {host.name}: {stderr}" if done.returncode else None

    with tempfile.NamedTemporaryFile() as archive:
        try:
            archive.write(f"exec({program!a}, {{}})\n".encode())
            _pack(files, archive, follow=not is_code)
            archive.flush()
        except OSError as error:
            raise CommandError(f"cannot pack the files for the hosts: {error}") from None
        with ThreadPoolExecutor(16) as pool:
            if problems := list(filter(None, pool.map(send, hosts))):
                raise UnreachableError("\n".join(problems))
    return kept
