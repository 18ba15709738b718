"""Serves the launcher's requests on standard input. When that ends, so does an attached job."""

from __future__ import annotations

import contextlib
import fcntl
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from podling_host.launcher.agent import network, processes, supervisor, wire

_SECONDS_WHEN_ORPHANED = 10


def _journal(mark: str) -> Path:
    """Where a detached job's events are kept."""
    return Path.home() / ".local/state/podling/hosts" / mark


def _is_being_written(file: IO[bytes]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def _in_background(work: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _fork_supervisor(job: dict[str, Any], events: IO[bytes], unused: int | None) -> None:
    if os.fork() != 0:
        events.close()
        return
    try:
        os.setsid()
        for stream in (0, 1, 2):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        send = wire.sender(events)
        if unused is not None:
            os.close(unused)
            processes.end_with_parent(signal.SIGTERM)

        def report(kind: str, **fields: Any) -> None:
            if kind == "line" and job["is_detached"]:
                fields["text"] = wire.conceal(fields["text"], job["secrets"])
            send(kind, **fields)

        try:
            supervisor.supervise(job, report)
        except Exception:
            report("line", time=time.time(), stream=2, rank=None, text=traceback.format_exc())
    finally:
        os._exit(0)


class Agent:
    def __init__(self) -> None:
        self._send = wire.sender(sys.stdout.buffer)
        self._listeners: list[socket.socket] = []
        self._attached: str | None = None  # the mark of the job that ends with this agent
        self._heard = False

    def hello(self, timeout: float) -> dict[str, Any]:
        _in_background(self._beat)
        _in_background(self._watch_launcher, timeout)
        pci = []
        for device in Path("/sys/bus/pci/devices").glob("*"):
            with contextlib.suppress(OSError):
                pci.append([(device / name).read_text().strip() for name in ("vendor", "device")])
        return {"address": network.own_address(), "pci": pci}

    def route(self, other: str) -> dict[str, Any]:
        return {"address": network.address_towards(other)}

    def listen(self, address: str, ports: list[int | None]) -> dict[str, Any]:
        self._listeners = [network.listen(address, port) for port in ports]
        return {"ports": [listener.getsockname()[1] for listener in self._listeners]}

    def probe(self, targets: list[tuple[str, int]], seconds: float) -> dict[str, Any]:
        return {"failures": network.probe(targets, seconds)}

    def start(self, job: dict[str, Any]) -> dict[str, Any]:
        for listener in self._listeners:
            network.reserve(listener)
        if not job["is_detached"]:
            self._attached = job["mark"]
            readable, writable = os.pipe()
            _fork_supervisor(job, os.fdopen(writable, "wb"), readable)
            _in_background(self._relay, os.fdopen(readable, "rb"))
            return {"offset": 0}
        path = _journal(job["mark"])
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        path.touch(0o600)
        events = path.open("ab")
        fcntl.flock(events, fcntl.LOCK_EX)  # the supervisor holds it for as long as it lives
        offset = events.tell()
        _fork_supervisor(job, events, None)
        return {"offset": offset}

    def follow(self, mark: str, offset: int, waits: bool) -> dict[str, Any]:
        _in_background(self._tail, _journal(mark), offset, waits)
        return {}

    def stop(self, mark: str, grace: float) -> dict[str, Any]:
        def end() -> None:
            processes.end(mark, grace)
            self._send("stopped")

        _in_background(end)
        return {}

    def _relay(self, events: IO[bytes]) -> None:
        has_exited = False
        for message in filter(None, map(wire.decode, events)):
            has_exited |= message["kind"] == "exit"
            self._send(**message)
        if not has_exited:
            self._send("end")

    def _tail(self, path: Path, offset: int, waits: bool) -> None:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as events:
            while True:
                goes_on = waits and _is_being_written(events)
                events.seek(offset)
                for line in events:
                    if not line.endswith(b"\n"):
                        break
                    offset += len(line)
                    if message := wire.decode(line):
                        self._send(**message, offset=offset)
                if not goes_on:
                    break
                time.sleep(0.2)
        self._send("end")

    def _beat(self) -> None:
        while True:
            self._send("beat")
            time.sleep(1)

    def _watch_launcher(self, timeout: float) -> None:
        # Counted, not read off a clock, so that a host that was itself frozen blames nobody.
        silent = 0
        while silent <= timeout + 2:
            time.sleep(1)
            silent, self._heard = 0 if self._heard else silent + 1, False
        self._leave()

    def _leave(self) -> None:
        if self._attached:
            processes.end(self._attached, _SECONDS_WHEN_ORPHANED)
        os._exit(0)

    def serve(self) -> None:
        # A host that shuts down signals everything, and the job's last words are still to come.
        signal.signal(signal.SIGTERM, lambda *_: self._attached and self.stop(self._attached, 60))
        for request in filter(None, map(wire.decode, sys.stdin.buffer)):
            self._heard = True
            if (kind := request.pop("kind")) == "beat":
                continue
            try:
                self._send("reply", to=kind, **getattr(self, kind)(**request))
            except OSError as error:
                self._send("reply", to=kind, error=str(error))
        self._leave()
