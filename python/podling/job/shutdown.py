"""How a process leaves a job: together with the others, or at once."""

import atexit
import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import NoReturn

from podling import _engine
from podling.job import termination

_exit_hooks: list[Callable[[], None]] = []
_reports: list[Callable[[], None]] = []


def at_any_exit(report: Callable[[], None]) -> None:
    """Unlike atexit's, it also runs in a forked replica and in one that leaves at once."""
    _reports.append(report)
    atexit.register(run_reports)


def run_reports() -> None:
    while _reports:
        try:
            _reports.pop()()
        except Exception:
            traceback.print_exc()


def before_leaving_job(hook: Callable[[], None], first: bool = False) -> None:
    """They run in the order in which they were added, unless one must be `first`."""
    _exit_hooks.insert(0 if first else len(_exit_hooks), hook)


def finish_steps() -> None:
    # SIGTERM may stop each rank at another line, and one in a step that the others never run.
    if not termination.has_left():
        _engine.finish()


def leave_job() -> None:
    while _exit_hooks:
        _exit_hooks.pop(0)()


def abandon_job() -> None:
    """Let the process end with its own status, but without waiting for others or for XLA."""
    _exit_hooks.clear()
    _engine.skip_destructors()


def leave_now(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which would wait for threads that wait for other ranks."""
    run_reports()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
