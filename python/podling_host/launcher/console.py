"""Shows a job's output, and keeps a log of each host."""

import collections
import contextlib
import functools
import os
import re
import sys
import time
from pathlib import Path
from typing import IO

from podling_host.launcher.agent import wire
from podling_host.launcher.cluster import Host
from podling_host.launcher.link import Message

_KEPT_LINES = 300
_LINES_WITHOUT_TRACEBACK = 15
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


def _stamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _write(file: IO[str], text: str) -> None:
    # Neither a closed pipe nor a full disk is a reason to lose the job.
    with contextlib.suppress(OSError, ValueError):
        encoding = getattr(file, "encoding", None) or "utf-8"
        file.write(f"{text}\n".encode(encoding, "replace").decode(encoding))
        file.flush()


def open_log(path: Path) -> IO[str]:
    """For its owner alone, in any folder: a job may print a secret or its data."""
    private = functools.partial(os.open, mode=0o600)
    file = open(path, "a", encoding="utf-8", opener=private)  # noqa: SIM115
    with contextlib.suppress(PermissionError):  # a disk that has no modes
        os.fchmod(file.fileno(), 0o600)  # for one that an earlier job has begun
    return file


class Console:
    def __init__(self, folder: Path | None, secrets: dict[str, str]) -> None:
        self.is_quiet = False  # then the hosts' lines go to the logs alone
        self._folder, self._secrets = folder, secrets
        self._logs: dict[str, IO[str]] = {}
        self.begin([])

    def begin(self, hosts: list[Host]) -> None:
        """For each command that is run on them."""
        self._names = [host.name for host in hosts]
        self._width = max(map(len, self._names), default=0)
        self._with_ranks: set[int] = set()
        self._errors = [collections.deque[str](maxlen=_KEPT_LINES) for _ in hosts]

    def _log(self, name: str, stamp: str, text: str) -> None:
        if self._folder is None:
            return
        with contextlib.suppress(OSError):
            if name not in self._logs:
                path = self._folder / (re.sub(r"[^\w.-]", "_", name) + ".log")
                self._logs[name] = open_log(path)
            _write(self._logs[name], f"{stamp} {wire.conceal(text, self._secrets)}")

    def say(self, text: str) -> None:
        """A word of the launcher's own."""
        if not self.is_quiet:
            _write(sys.stderr, f"podling: {text}")
        for line in f"podling: {text}".split("\n"):
            self._log("podling", _stamp(time.time()), line)

    def show(self, index: int, message: Message) -> None:
        if message.get("has_ranks"):
            self._with_ranks.add(index)
        if message["kind"] != "line":
            return
        # A host's own process has the host's number, unless it has started replicas.
        rank = message["rank"]
        rank = rank if rank is not None else "-" if index in self._with_ranks else index
        stamp, name = _stamp(message["time"]), self._names[index]
        text = f"{name:{self._width}} rank {rank} | {message['text']}"
        if not self.is_quiet:
            _write(sys.stdout if message["stream"] == 1 else sys.stderr, f"{stamp[11:]} {text}")
        self._log(name, stamp, text)
        if message["stream"] == 2:
            self._errors[index].append(message["text"])

    def last_error(self, index: int) -> str:
        """The host's last traceback with its causes, or else the end of its standard error."""
        lines = list(self._errors[index])
        starts = [i for i, line in enumerate(lines) if "Traceback (most recent call last)" in line]
        while len(starts) > 1 and lines[max(starts[-1] - 2, 0)].startswith(_CHAINED):
            starts.pop()
        return "\n".join(lines[starts[-1] if starts else -_LINES_WITHOUT_TRACEBACK :]).strip()
