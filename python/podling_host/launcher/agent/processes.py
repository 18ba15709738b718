"""Finds and ends a job's processes, also those that have lost their parents."""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import time
from pathlib import Path

MARK = "PODLING_JOB"
_SET_PARENT_DEATH_SIGNAL = 1


def end_with_parent(number: int) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(number))


def _find(mark: str, sessions: set[int]) -> list[int]:
    """Those with the mark in their environment, and all in their sessions, which it adds."""
    wanted, session_of = f"{MARK}={mark}".encode(), {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            state, _, _, session = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:4]
            if state != b"Z":
                session_of[int(folder.name)] = int(session)
                if wanted in (folder / "environ").read_bytes().split(b"\0"):
                    sessions.add(int(session))
    sessions.discard(os.getsid(0))
    return [pid for pid, session in session_of.items() if session in sessions]


def _signal(pids: list[int], *numbers: int) -> None:
    for number in numbers:
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, number)


def end(mark: str, grace: float, session: int | None = None) -> None:
    """Ask them to end, and kill those that are left after `grace` seconds."""
    sessions = {session} if session else set()
    deadline = time.monotonic() + grace
    _signal(_find(mark, sessions), signal.SIGTERM, signal.SIGCONT)
    # One that waits for a dead disk cannot be killed.
    while (left := _find(mark, sessions)) and time.monotonic() < deadline + 5:
        if time.monotonic() >= deadline:
            _signal(left, signal.SIGKILL)
        time.sleep(0.1)
