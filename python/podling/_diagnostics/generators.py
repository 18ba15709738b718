"""Notices the time that a training loop waits for an iterator of the user's own."""

import inspect
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

from podling import _stacks

_INTERVAL = 0.005


def _consumer(frame: FrameType | None) -> FrameType | None:
    """The frame of the loop, if the thread is within the iterator that feeds it."""
    found = None
    while frame is not None:
        code = frame.f_code
        if code.co_name == "_call_impl" or _stacks.is_loader(code):
            return None  # a model's, or one that is timed exactly
        is_generator = code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("<")
        iterates = is_generator or code.co_name in ("__next__", "__getitem__")
        if iterates and _stacks.is_users(code):
            found = frame.f_back
        frame = frame.f_back
    return found


def watch(thread: int, stop: threading.Event, report: Callable[[int, list[str]], None]) -> None:
    """Calls `report` with the start of each interval at whose end the thread was waiting."""
    start = time.time_ns()
    while not stop.wait(_INTERVAL):
        if loop := _consumer(sys._current_frames().get(thread)):
            report(start, _stacks.lines(_stacks.walk(loop)))
        start = time.time_ns()
