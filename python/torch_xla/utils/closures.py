"""Runs functions in order, away from the training loop."""

import abc
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

Closure = Callable[[], Any]


class ClosureHandler(abc.ABC):
    @abc.abstractmethod
    def run(self, closure: Closure) -> None: ...

    def run_all(self, closures: Iterable[Closure]) -> None:
        for closure in closures:
            self.run(closure)


class AsyncClosureHandler(ClosureHandler):
    """`run` waits only while `max_queue_size` closures do, and raises if an earlier one has."""

    def __init__(self, max_queue_size: int = 100) -> None:
        self._limit, self._thread = max(max_queue_size, 1), ThreadPoolExecutor(1)
        self._running: deque[Future[Any]] = deque()

    def run(self, closure: Closure) -> None:
        while self._running and (self._running[0].done() or len(self._running) > self._limit):
            if error := self._running.popleft().exception():
                raise RuntimeError("AsyncClosureHandler: an earlier closure has failed.") from error
        self._running.append(self._thread.submit(closure))
