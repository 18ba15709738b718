"""The launcher's connection to the agent on one host."""

import collections
import contextlib
import functools
import os
import queue
import shlex
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

from podling_host.base.errors import CommandError
from podling_host.launcher.agent import wire
from podling_host.launcher.cluster import Host

Message = dict[str, Any]

# Nothing of the user's is on a command line: no shell can misread it, and `ps` does not show it.
_PYTHON_FLAGS = ("-I", "-c", "import sys;exec(sys.stdin.buffer.readline())")
_LOADER = """
import sys, types
for name, source in SOURCES:
    module = sys.modules[name] = types.ModuleType(name)
    package, _, last = name.rpartition(".")
    if package:
        setattr(sys.modules[package], last, module)
    exec(compile(source, name, "exec"), module.__dict__)
module.Agent().serve()
"""


@functools.cache
def _agent_program() -> bytes:
    sources = [
        (name, "")
        for name in ("podling_host", "podling_host.launcher", "podling_host.launcher.agent")
    ]
    for name in ("wire", "processes", "network", "output", "supervisor", "main"):
        text = (Path(__file__).with_name("agent") / f"{name}.py").read_text()
        sources.append((f"podling_host.launcher.agent.{name}", text))
    return f"exec({_LOADER!a}, {{'SOURCES': {sources!a}}})\n".encode()


def python_command(host: Host) -> list[str]:
    """It runs the first line of its standard input."""
    if host.shell is None:
        return [sys.executable, *_PYTHON_FLAGS]
    return [*host.shell, shlex.join(["exec", "python3", *_PYTHON_FLAGS])]


class Link:
    """It puts (itself, message) into `inbox`, and last a message of the kind "lost"."""

    def __init__(self, index: int, host: Host, inbox: "queue.Queue[tuple[Link, Message]]") -> None:
        self.index = index
        self.silence = 0.0  # in seconds, as the pool counts them
        self._inbox = inbox
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._outbox.put(_agent_program())
        self._stderr_lines: collections.deque[str] = collections.deque(maxlen=20)
        command, pipe = python_command(host), subprocess.PIPE
        try:
            # In a session of its own, so that Ctrl-C reaches only the launcher.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
            )
        except OSError as error:
            raise CommandError(f"cannot run {command[0]}: {error.strerror}.") from None
        self._listening = self._start(self._read_stderr, self._process.stderr)
        self._start(self._read, self._process.stdout)
        self._start(self._write, self._process.stdin)

    @staticmethod
    def _start(work: Any, file: Any) -> threading.Thread:
        thread = threading.Thread(target=work, args=(file,), daemon=True)
        thread.start()
        return thread

    def send(self, kind: str, **fields: Any) -> None:
        self._outbox.put(wire.encode({"kind": kind, **fields}))

    def close_input(self) -> None:
        self._outbox.put(b"")

    def close(self, timeout: float = 0) -> None:
        self.close_input()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout)
        if self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _write(self, file: IO[bytes]) -> None:
        with contextlib.suppress(OSError), file:
            while True:
                try:
                    data = self._outbox.get(timeout=1)
                except queue.Empty:
                    data = wire.encode({"kind": "beat"})
                if not data:
                    return
                file.write(data)
                file.flush()

    def _read_stderr(self, file: IO[bytes]) -> None:
        with file:
            self._stderr_lines.extend(line.decode(errors="replace").strip() for line in file)

    def _read(self, file: IO[bytes]) -> None:
        with file:
            for message in filter(None, map(wire.decode, file)):
                self._inbox.put((self, message))
        self._listening.join(1)
        self._inbox.put((self, {"kind": "lost", "reason": "\n".join(list(self._stderr_lines))}))
