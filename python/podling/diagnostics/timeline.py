"""Collects what the engine and the loaders do, for as long as anyone wants to know."""

import os
import threading
import time
from typing import NamedTuple

from podling import _engine
from podling.data import device_loader

MOST_EVENTS = 300_000


class Event(NamedTuple):
    kind: str
    detail: str
    amount: int
    start: int  # in nanoseconds since the epoch
    duration: int
    thread: int
    stack: int


_lock = threading.RLock()
_open: list["Timeline"] = []


def _deliver(events: list[Event]) -> None:
    with _lock:
        events = [*map(Event._make, _engine.take_events()), *events]
        for timeline in _open:
            timeline.is_full |= len(timeline.events) >= MOST_EVENTS
            timeline.events += [] if timeline.is_full else events


def add(kind: str, detail: str, start: int, stack: int = 0) -> None:
    """An event that ends now."""
    if _open:
        thread = threading.get_native_id()
        _deliver([Event(kind, detail, 0, start, time.time_ns() - start, thread, stack)])


def add_input(start: int) -> None:
    """A wait for a batch, which ends now."""
    if _open:
        add("input", "", start, _engine.current_stack())


def _update() -> None:
    _engine.set_tracing(bool(_open), any(it.needs_lines_of_ops for it in _open))


class Timeline:
    """It collects from now until `close`."""

    def __init__(self, needs_lines_of_ops: bool = False) -> None:
        self.needs_lines_of_ops = needs_lines_of_ops
        self.events: list[Event] = []
        self.is_full = False
        with _lock:
            _deliver([])
            _open.append(self)
            _update()

    def read(self) -> list[Event]:
        _deliver([])
        return self.events

    def close(self) -> list[Event]:
        with _lock:
            _deliver([])
            _open.remove(self)
            _update()
        return self.events


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()  # another thread of the parent may have held it


os.register_at_fork(after_in_child=_after_fork)
device_loader.wait_observers.append(add_input)
