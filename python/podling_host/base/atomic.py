"""Local files that appear whole or not at all."""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from typing import IO

from podling_host.base import pids

FilePath = str | os.PathLike[str]

_PARTIAL = re.compile(rf"\..*\.({pids.PATTERN})_[0-9a-f]{{8}}\.partial", re.DOTALL)
_ABANDONED_SECONDS = 3600


def remove_partial_files(folder: FilePath) -> None:
    """Those that killed processes have left."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if found := _PARTIAL.fullmatch(entry.name):
                with contextlib.suppress(OSError):
                    is_written = pids.is_running(found[1])
                    if is_written is None:
                        is_written = time.time() - entry.stat().st_mtime < _ABANDONED_SECONDS
                    if not is_written:
                        os.remove(entry)


@contextlib.contextmanager
def write(path: FilePath) -> Iterator[IO[bytes]]:
    """The old file stays until the new one is whole, which gets its mode.
    `remove_partial_files` clears what a kill leaves."""
    folder, name = os.path.split(path)
    partial = os.path.join(folder, f".{name[:40]}.{pids.own()}_{uuid.uuid4().hex[:8]}.partial")
    try:
        with open(partial, "wb") as file:
            with contextlib.suppress(OSError):  # there is none, or the disk has no modes
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.remove(partial)
        if isinstance(error, OSError) and error.errno and error.filename in (None, partial):
            error.filename = os.fspath(path)
        raise


def write_through(path: FilePath) -> contextlib.AbstractContextManager[IO[bytes]]:
    """For a path that the user names: a link, a pipe or a device is written to, not replaced."""
    if os.path.exists(path) and not os.path.isfile(path):
        return open(path, "wb")
    target = os.path.realpath(path)
    remove_partial_files(os.path.dirname(target))
    return write(target)
