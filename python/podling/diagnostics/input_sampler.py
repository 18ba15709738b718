"""Notices the time that a training loop waits for an iterator of the user's own."""

import inspect
import sys
import threading
import time
from types import CodeType, FrameType
from typing import NamedTuple

from podling.diagnostics.timeline import MOST_EVENTS
from podling.job import stacks

_INTERVAL = 0.005


class Sample(NamedTuple):
    """An interval at whose end the thread was within the iterator."""

    thread: int
    start: int
    end: int
    lines: list[str]


def _iterates(code: CodeType) -> bool:
    is_generator = code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("<")
    iterates = is_generator or code.co_name in ("__next__", "__getitem__")
    return bool(iterates and stacks.is_users(code))


class Sampler:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._threads: set[int] = set()
        self._trainers: set[CodeType] = set()
        self._stopped = threading.Event()

    def follow_this_thread(self) -> None:
        """Call it where a step is made: a generator on the stack is then no source of input."""
        self._trainers.update(it for it, _ in stacks.walk(sys._getframe()) if _iterates(it))
        if (thread := threading.get_native_id()) not in self._threads:
            self._threads.add(thread)
            arguments = thread, threading.get_ident()
            threading.Thread(target=self._watch, args=arguments, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _consumer(self, frame: FrameType | None) -> FrameType | None:
        """The frame of the loop, if the thread is within the iterator that feeds it."""
        found = None
        while frame is not None:
            code = frame.f_code
            if code.co_name == "_call_impl" or stacks.is_loader(code):
                return None  # a model's, or one that is timed exactly
            if _iterates(code) and code not in self._trainers:
                found = frame.f_back
            frame = frame.f_back
        return found

    def _watch(self, thread: int, ident: int) -> None:
        start = time.time_ns()
        while not self._stopped.wait(_INTERVAL) and len(self.samples) < MOST_EVENTS:
            end = time.time_ns()
            if loop := self._consumer(sys._current_frames().get(ident)):
                self.samples.append(Sample(thread, start, end, stacks.lines(stacks.walk(loop))))
            start = end
