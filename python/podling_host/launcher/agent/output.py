"""Turns what a host's processes write into events, each with its rank."""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import selectors
import socket
import struct
import time
from collections.abc import Callable
from dataclasses import dataclass

_LONGEST_LINE = 1 << 16
_SECONDS_BETWEEN_REDRAWS = 5


@dataclass
class _Stream:
    number: int
    rank: int | None  # None for the host's own process
    pending: bytes = b""
    drawn_at: float = 0


class Output:
    """The other end of podling_host.base.supervisor."""

    def __init__(self, send: Callable[..., None], is_contained: bool) -> None:
        self.name = f"podling-{secrets.token_hex(16)}"
        self._send, self._is_contained = send, is_contained
        self._inodes: set[int] = set()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(f"\0{self.name}")
        self._listener.listen(128)
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    def add(self, pipe: int, number: int, rank: int | None = None) -> None:
        self._inodes.add(os.fstat(pipe).st_ino)
        self._selector.register(pipe, selectors.EVENT_READ, _Stream(number, rank))

    def pump(self, seconds: float) -> bool:
        """Whether there was anything to read."""
        ready = self._selector.select(seconds)
        for key, _ in ready:
            if key.data is None:
                with contextlib.suppress(OSError, ValueError):
                    self._answer()
            else:
                self._read(key.fd, key.data)
        return bool(ready)

    def _answer(self) -> None:
        with self._listener.accept()[0] as line:
            credentials = line.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            if struct.unpack("3i", credentials)[1] not in (0, os.getuid()):
                return
            line.settimeout(5)
            text, extras, _, _ = line.recvmsg(1 << 16, socket.CMSG_SPACE(4))
            message = json.loads(text)
            if not extras:
                self._send("note", **message)
                line.send(b"y")
                return
            pipe = struct.unpack_from("i", extras[0][2])[0]
            # In a container the pipes are Docker's.
            if self._is_contained or message["inode"] in self._inodes:
                self.add(pipe, message["stream"], message["rank"])
                self._send("note", has_ranks=True)
                line.send(b"y")
            else:
                os.close(pipe)

    def _read(self, pipe: int, stream: _Stream) -> None:
        data = os.read(pipe, 1 << 16)
        *lines, rest = (stream.pending + data).split(b"\n")
        # Of a progress bar, which redraws its line, only a frame now and then is shown.
        frames, returns, stream.pending = rest[:-1].rpartition(b"\r")
        stream.pending += rest[-1:]
        if returns and time.monotonic() - stream.drawn_at > _SECONDS_BETWEEN_REDRAWS:
            stream.drawn_at = time.monotonic()
            lines += [frames] if frames else []
        if stream.pending and (not data or len(stream.pending) > _LONGEST_LINE):
            lines.append(stream.pending)
            stream.pending = b""
        for line in lines:
            text = line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")
            self._send("line", time=time.time(), stream=stream.number, rank=stream.rank, text=text)
        if not data:
            self._selector.unregister(pipe)
            os.close(pipe)
