"""Finds out, before a job starts, whether its hosts reach each other."""

from __future__ import annotations

import contextlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor

_USUAL_PORTS = range(12355, 12455)


def own_address() -> str:
    """The one at which SSH has reached this host."""
    fields = os.environ.get("SSH_CONNECTION", "").split()
    return fields[2] if len(fields) == 4 else socket.gethostname()


def address_towards(other: str) -> str:
    family, *_, target = socket.getaddrinfo(other, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def _listen(address: str, port: int, is_exclusive: bool) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not is_exclusive)
        listener.bind((address if address.startswith("127.") else "", port))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        listener.listen(1024)
    except OSError:
        listener.close()
        raise
    return listener


def listen(address: str, port: int | None) -> socket.socket:
    """With no port, on the first of the usual ones that no other job has reserved."""
    if port is not None:
        return _listen(address, port, is_exclusive=False)
    for usual in _USUAL_PORTS:
        with contextlib.suppress(OSError):
            return _listen(address, usual, is_exclusive=True)
    return _listen(address, 0, is_exclusive=True)


def reserve(listener: socket.socket) -> None:
    """Stop listening, but keep the port from other launchers. The job can still take it."""
    with contextlib.suppress(OSError):
        listener.shutdown(socket.SHUT_RD)


def probe(targets: list[tuple[str, int]], seconds: float) -> list[str | None]:
    """For each, why it cannot be reached."""

    def reach(target: tuple[str, int]) -> str | None:
        try:
            socket.create_connection((target[0], target[1]), seconds).close()
        except OSError as error:
            return error.strerror or "no answer"
        return None

    with ThreadPoolExecutor(64) as pool:
        return list(pool.map(reach, targets))
