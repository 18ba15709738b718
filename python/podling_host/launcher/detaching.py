"""Moves the launcher into the background once its job has started."""

import os
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path

from podling_host.base.errors import CommandError
from podling_host.launcher.console import open_log


def in_background(supervise: Callable[[Callable[[], None]], int], log: Path) -> int:
    """Return 0 when `supervise` calls its argument, or its status if it ends before that."""
    readable, writable = os.pipe()
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        os.close(writable)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: os.kill(child, number))
        if os.read(readable, 1):
            return 0
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def leave_terminal() -> None:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        with open_log(log) as file:
            for stream in (1, 2):
                os.dup2(file.fileno(), stream)
        os.write(writable, b"y")

    status = 1
    try:
        os.setsid()
        status = supervise(leave_terminal)
    except CommandError as error:
        print(f"podling: {error}", file=sys.stderr)
        status = error.status
    except BaseException:
        traceback.print_exc()
    sys.stderr.flush()
    os._exit(status)
