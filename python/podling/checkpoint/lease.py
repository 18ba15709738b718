"""One job at a time saves to a folder. Buckets have no locks, so it keeps a file there fresh."""

import contextlib
import itertools
import os
import random
import re
import secrets
import threading
import time
import weakref

from podling_host.base import pids
from podling_host.storage import urls

_NAME = re.compile(rf"\.lease-({pids.PATTERN})-\w+")
_RENEWAL_SECONDS = 5.0
_SILENCE_SECONDS = 30.0
_EXPIRY_SECONDS = 300.0  # far more than the clocks of two machines differ
_SECONDS_TO_RELEASE = 10.0

_held: weakref.WeakSet["Lease"] = weakref.WeakSet()
os.register_at_fork(after_in_child=_held.clear)


def _renew(url: str) -> None:
    urls.write(url, f"{time.time()}\nprocess {os.getpid()} on {os.uname().nodename}".encode())


def _renew_until(url: str, released: threading.Event) -> None:
    while not released.wait(_RENEWAL_SECONDS):
        with contextlib.suppress(OSError):  # the next save reports a storage that is down
            if not urls.exists(url):
                return  # another job has taken over
            _renew(url)
    with contextlib.suppress(OSError):
        urls.remove(url)


def _release(pid: int, renewer: threading.Thread, released: threading.Event) -> None:
    if pid == os.getpid():
        released.set()
        if renewer is not threading.current_thread():
            renewer.join(_SECONDS_TO_RELEASE)


def _others(folder: str) -> dict[str, str]:
    """The process behind each lease of another."""
    found = filter(None, map(_NAME.fullmatch, urls.children(folder)))
    return {urls.join(folder, it[0]): it[1] for it in found if it[1] != pids.own()}


def _live_holder(url: str, process: str) -> str | None:
    """A process of another machine is watched until it renews its lease, or has had time to."""
    is_running, deadline = pids.is_running(process), time.monotonic() + _SILENCE_SECONDS
    with contextlib.suppress(FileNotFoundError, ValueError):
        text = urls.read(url)
        renewed, holder = text.decode().split("\n")
        if is_running is not None:
            return holder if is_running else None
        while time.time() - float(renewed) < _EXPIRY_SECONDS and time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 5)
            if urls.read(url) != text:
                return holder
    return None


class Lease:
    """Held from its making until it is dropped, or the process ends."""

    def __init__(self, folder: str) -> None:
        self._folder, self._pid = folder, os.getpid()
        self._url = urls.join(folder, f".lease-{pids.own()}-{secrets.token_hex(4)}")
        self._acquire()
        released = threading.Event()
        renewer = threading.Thread(
            target=_renew_until, args=(self._url, released), name="podling-lease", daemon=True
        )
        renewer.start()
        self.release = weakref.finalize(self, _release, self._pid, renewer, released)
        _held.add(self)

    def _acquire(self) -> None:
        for tries in itertools.count(1):
            stale = _others(self._folder)
            for url, process in stale.items():
                if holder := _live_holder(url, process):
                    raise OSError(
                        f"CheckpointManager: another job, {holder}, is saving to {self._folder}. "
                        "Give this one a folder of its own, or stop the other first."
                    )
                with contextlib.suppress(PermissionError):
                    urls.remove(url)
            _renew(self._url)
            # Of two that start together, at least one sees the other.
            if _others(self._folder).keys() <= stale.keys():
                return
            urls.remove(self._url)
            time.sleep(random.SystemRandom().uniform(0, tries))

    def is_held(self) -> bool:
        return self._pid == os.getpid() and urls.exists(self._url)


def release_all() -> None:
    for lease in list(_held):
        lease.release()
