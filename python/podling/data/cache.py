"""A folder of downloads, whose size is bounded across all the processes that share it.

A download first enters its size in a ledger. The ledger may overstate, as after a crash, but never
understates, and is counted anew from the files whenever it says that the cache is full. File
locks, which end with their process, mark what is being downloaded or read.
"""

import contextlib
import errno
import fcntl
import functools
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from podling_host.base.environment import variable
from podling_host.base.sizes import decimal_size, parse_size
from podling_host.storage import urls

Fill = Callable[[str], object]  # writes an entry's content to the path that it is given

DEFAULT_SIZE = "20GB"

_ENTRY = re.compile(r"[0-9a-f]{40}(\.(?P<reserved>\d+)\.partial)?")
_BLOCK = 4096
_POLL_SECONDS = 0.05


def key_of(*identity: object) -> str:
    """An entry's name. Nothing that a dataset chose ever becomes part of a path."""
    return hashlib.sha256(ascii(identity).encode()).hexdigest()[:40]


def _on_disk(size: int) -> int:
    return max(1, -(-size // _BLOCK)) * _BLOCK


@contextlib.contextmanager
def _locked(path: str, lock: int, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        fcntl.flock(descriptor, lock)
        yield descriptor
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if a fork has a copy
        os.close(descriptor)


def _remove_if_unused(path: str) -> bool:
    try:
        with _locked(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            os.remove(path)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True


class Cache:
    def __init__(self, folder: urls.Url | None = None, size: int | str | None = None) -> None:
        folder = folder or variable("PODLING_DATA_CACHE") or "~/.cache/podling/data"
        if not urls.is_local(folder):
            raise ValueError(f"cache_dir: expected a local folder, but got {folder}.")
        self.folder = urls.normalize(folder)
        if size is None:
            text = variable("PODLING_DATA_CACHE_SIZE") or DEFAULT_SIZE
            self.size = parse_size("PODLING_DATA_CACHE_SIZE", text)
        else:
            self.size = parse_size("cache_size", size)

    def _path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    @contextlib.contextmanager
    def _ledger(self) -> Iterator[int]:
        os.makedirs(self.folder, exist_ok=True)
        with _locked(self._path("podling.ledger"), fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT) as ledger:
            yield ledger

    def _evict(self, target: int) -> int:
        """Removes the entries read longest ago, until `target` bytes are left. Returns those."""
        total, whole = 0, []
        for name in os.listdir(self.folder):
            path, found = self._path(name), _ENTRY.fullmatch(name)
            if found and found["reserved"]:
                total += 0 if _remove_if_unused(path) else _on_disk(int(found["reserved"]))
            elif found or name.startswith("podling."):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(path)
                    total += _on_disk(status.st_size)
                    if found:
                        whole.append((status.st_mtime_ns, _on_disk(status.st_size), path))
        for _, size, path in sorted(whole):
            if total > target and _remove_if_unused(path):
                total -= size
        return total

    def _reserve(self, ledger: int, size: int) -> bool:
        entered = os.pread(ledger, 32, 0)
        total = int(entered) if entered.isdigit() else self.size
        if total + size > self.size:
            # Small files make room for many at once, as each count reads the whole folder.
            spare = self.size // 20 if size < self.size // 1000 else 0
            total = self._evict(self.size - size - spare)
        fits = total + size <= self.size
        os.pwrite(ledger, b"%020d" % (total + size * fits), 0)
        return fits

    def fetch(self, key: str, size: int, fill: Fill, what: str, wait: bool = True) -> None:
        """Makes the entry, unless it exists. Without `wait`, it leaves it to whoever has begun."""
        path = self._path(key)
        partial = f"{path}.{size}.partial"
        while not os.path.exists(path):
            with contextlib.ExitStack() as claim:
                with self._ledger() as ledger:
                    if os.path.exists(path):
                        return
                    self._require_room(size, what)
                    mine = _remove_if_unused(partial) and self._reserve(ledger, _on_disk(size))
                    if mine:
                        claim.enter_context(_locked(partial, fcntl.LOCK_EX, os.O_RDWR | os.O_CREAT))
                if mine:
                    return self._fill(partial, path, fill)
            if not wait:
                return
            time.sleep(_POLL_SECONDS)

    def _require_room(self, size: int, what: str) -> None:
        paths = [Path(self._path(name)) for name in ("podling.ledger", "podling.counts")]
        own = sum(_on_disk(path.stat().st_size) for path in paths if path.exists())
        if _on_disk(size) + own > self.size:
            raise ValueError(
                f"{what} needs {decimal_size(_on_disk(size) + own)} of cache, but its size is "
                f"{decimal_size(self.size)}. Raise cache_size or PODLING_DATA_CACHE_SIZE."
            )

    def _fill(self, partial: str, path: str, fill: Fill) -> None:
        try:
            fill(partial)
            with self._ledger():  # a count must not miss it between its two names
                os.replace(partial, path)
        except BaseException as error:
            with contextlib.suppress(OSError):
                os.remove(partial)
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise OSError(
                    errno.ENOSPC,
                    f"the disk of the cache {self.folder} is full. Lower cache_size, now "
                    f"{decimal_size(self.size)}, or put cache_dir on another disk.",
                ) from error
            raise

    @contextlib.contextmanager
    def open(self, key: str, size: int, fill: Fill, what: str) -> Iterator[IO[bytes]]:
        """The entry's file. Hold one at a time and briefly: others may need its room."""
        while True:
            with contextlib.ExitStack() as held:
                try:
                    descriptor = held.enter_context(_locked(self._path(key), fcntl.LOCK_SH))
                except FileNotFoundError:
                    descriptor = -1
                if descriptor >= 0 and os.fstat(descriptor).st_nlink:
                    with contextlib.suppress(PermissionError):  # another user's download
                        os.utime(descriptor)
                    yield held.enter_context(open(descriptor, "rb", closefd=False))
                    return
            self.fetch(key, size, fill, what)

    def read(self, key: str, size: int, fill: Fill, what: str) -> bytes:
        with self.open(key, size, fill, what) as file:
            return file.read()

    def read_url(self, key: str, size: int, url: str) -> bytes:
        """A local file is read in place."""
        if urls.is_local(url):
            return urls.read(url)
        return self.read(key, size, functools.partial(urls.download, url, size=size), url)

    def peek(self, key: str) -> bytes | None:
        try:
            return Path(self._path(key)).read_bytes()
        except FileNotFoundError:
            return None

    def discard(self, key: str) -> None:
        Path(self._path(key)).unlink(missing_ok=True)

    def counts(self) -> dict[str, int]:
        """The sample counts of shards without an index. They are kept when the shards are not."""
        lines = re.findall(rb"([0-9a-f]{40}) (\d+)\n", self.peek("podling.counts") or b"")
        return {key.decode(): int(count) for key, count in lines}

    def note_count(self, key: str, count: int) -> None:
        with self._ledger() as ledger:
            self._reserve(ledger, _BLOCK)
            with open(self._path("podling.counts"), "a") as file:
                file.write(f"{key} {count}\n")
