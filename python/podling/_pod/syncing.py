"""Copies files to the hosts, as a tar through each one's shell."""

import os
import shlex
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from podling._errors import CommandError
from podling._pod.cluster import Host
from podling._pod.crew import Unreachable

_MOST_BYTES = 2 << 30
_SECONDS_TO_COPY = 3600
_LEFT_OUT = {".git", "__pycache__", ".ipynb_checkpoints", ".mypy_cache", ".pytest_cache"}


def destination(folder: Path) -> str:
    """Under a host's home."""
    return f"podling/{folder.resolve().name}"


def _walk(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        if "pyvenv.cfg" in files:  # a virtual environment works only where it was made
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _LEFT_OUT)
        links = [name for name in folders if Path(parent, name).is_symlink()]
        yield from (Path(parent, name) for name in (*sorted(files), *links))


def _ignored_by_git(folder: Path) -> list[Path]:
    command = [
        "git",
        "ls-files",
        "-z",
        "--others",
        "--ignored",
        "--exclude-standard",
        "--directory",
    ]
    try:
        listing = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    paths = [folder / os.fsdecode(name) for name in listing.split(b"\0") if name]
    return [] if folder in paths else paths


def code_files(folder: Path) -> dict[str, Path]:
    """By their names on a host. What git ignores is left out."""
    ignored, files, size = set(_ignored_by_git(folder)), {}, 0
    for path in _walk(folder):
        if path in ignored or not ignored.isdisjoint(path.parents):
            continue
        files[str(path.relative_to(folder))] = path
        size += path.lstat().st_size
        if size > _MOST_BYTES:
            raise CommandError(
                f"--sync copies at most 2 GiB, but {folder} holds more. Name the folder of the "
                "code alone, or list data and checkpoints in .gitignore; data belongs in a bucket."
            )
    return files


def copy(files: Mapping[str, Path], folder: str, hosts: list[Host], follow: bool = False) -> None:
    """Files that are there and not here stay: they may be the job's results."""
    target = shlex.quote(folder)
    unpack = f"cd && mkdir -p {target} && tar -xzf - --no-same-owner -C {target}"

    def send(host: Host) -> str | None:
        with open(archive.name, "rb") as data:
            try:
                done = subprocess.run(
                    [*(host.shell or ("sh", "-c")), unpack],
                    stdin=data,
                    capture_output=True,
                    timeout=_SECONDS_TO_COPY,
                )
            except subprocess.TimeoutExpired:
                return f"copying to {host.name} has taken more than an hour"
        complaint = done.stderr.decode(errors="replace").strip()
        return f"cannot copy to {host.name}: {complaint}" if done.returncode else None

    with tempfile.NamedTemporaryFile() as archive:
        try:
            with tarfile.open(archive.name, "w:gz", compresslevel=1, dereference=follow) as tar:
                for name, path in files.items():
                    tar.add(path, name, recursive=False)
        except OSError as error:
            raise CommandError(f"cannot pack the files for the hosts: {error}") from None
        with ThreadPoolExecutor(16) as pool:
            if problems := list(filter(None, pool.map(send, hosts))):
                raise Unreachable("\n".join(problems))
