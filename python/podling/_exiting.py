"""How a process leaves a job: together with the others, or at once."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import NoReturn

_farewells: list[Callable[[], None]] = []


def before_leaving_job(farewell: Callable[[], None]) -> None:
    _farewells.append(farewell)


def leave_job() -> None:
    while _farewells:
        _farewells.pop()()


def leave_now(status: int) -> NoReturn:
    """Skip the interpreter's shutdown, which would wait for threads that wait for other ranks."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    os._exit(status)
