"""The end of a step: starting its work, and the closures that wait for its results."""

import atexit
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from podling import _engine
from podling.job import shutdown

_MOST_WAITING = 100  # closures in the background

Position = tuple[int, int]  # a tape, and an op on it


@dataclass
class _Closure:
    function: Callable[..., Any]
    args: Sequence[Any]
    run_async: bool
    position: Position


class _Closures(threading.local):
    def __init__(self) -> None:
        self.queued: list[_Closure] = []
        self.running: deque[Future[Any]] = deque()
        self.background: ThreadPoolExecutor | None = None

    def collect(self, leave: int) -> None:
        """Raise what closures in the background have raised."""
        while self.running and (self.running[0].done() or len(self.running) > leave):
            self.running.popleft().result()


_closures = _Closures()
sync_observers: list[Callable[[], None]] = []


def add_step_closure(
    closure: Callable[..., Any], args: Sequence[Any] = (), run_async: bool = False
) -> None:
    """Call `closure(*args)` once this step has been cut, when reading tensors splits nothing."""
    position = _engine.position(_engine.current_device()) if _engine.started() else (0, 0)
    _closures.queued.append(_Closure(closure, args, run_async, position))


def sync(wait: bool = False, reset_scope: bool = True) -> None:
    """Start all recorded work; with `wait`, return only when it has finished."""
    _engine.sync()
    if wait:
        _engine.wait()
    for observer in sync_observers:
        observer()
    run_closures()
    if wait:
        _closures.collect(0)


def queued_closures() -> int:
    return len(_closures.queued)


def run_closures() -> None:
    closures, _closures.queued = _closures.queued, []
    for closure in closures:
        if not closure.run_async:
            closure.function(*closure.args)
            continue
        _closures.background = _closures.background or ThreadPoolExecutor(1, "podling-closures")
        _closures.running.append(_closures.background.submit(closure.function, *closure.args))
    _closures.collect(_MOST_WAITING)


def drop_closures_after(position: Position) -> None:
    _closures.queued = [it for it in _closures.queued if it.position <= position]


def _at_exit(finish: Callable[[], None]) -> None:
    """Unless the script has raised, a failure of its last step is its own."""
    if not _engine.started() or hasattr(sys, "last_value"):
        return
    try:
        finish()
    except Exception:
        traceback.print_exc()
        _engine.fail_at_exit()


def _finish_closures() -> None:
    if _closures.queued:
        _engine.flush()
        run_closures()
    _closures.collect(0)


def finish_at_exit() -> None:
    """Have the last step's closures run, and its checks."""
    # Closures may need thread pools, which atexit comes too late for.
    threading._register_atexit(_at_exit, _finish_closures)  # type: ignore[attr-defined]
    atexit.register(_at_exit, shutdown.finish_steps)


class RateTracker:
    """Samples per second: lately, and since the start."""

    def __init__(self, smooth_factor: float | None = None) -> None:
        self._weight = 0.4 if smooth_factor is None else smooth_factor
        self._start = self._last = time.monotonic()
        self._total = self._counted = 0.0
        self._rate: float | None = None

    def add(self, count: float) -> None:
        self._total += count

    def rate(self) -> float:
        """Since the previous call, averaged with its answer."""
        now = time.monotonic()
        if self._total > self._counted and now > self._last:
            latest = (self._total - self._counted) / (now - self._last)
            earlier = latest if self._rate is None else self._rate
            self._rate = self._weight * earlier + (1 - self._weight) * latest
            self._last, self._counted = now, self._total
        return self._rate or 0.0

    def global_rate(self) -> float:
        elapsed = time.monotonic() - self._start
        return self._total / elapsed if elapsed > 0 else 0.0
