"""CUDA's streams and events. A device runs its programs in order, so there is one stream."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from podling.runtime import steps
from podling.runtime.devices import Device, index_of


class Event:
    """One that has timing ends the program and waits for it, so it belongs between steps."""

    def __init__(self, enable_timing: bool = False, blocking: bool = False) -> None:
        self._has_timing = enable_timing
        self._seconds: float | None = None

    def record(self, stream: Any = None) -> None:
        if self._has_timing:
            steps.sync(wait=True)
            self._seconds = time.perf_counter()

    def wait(self, stream: Any = None) -> None:
        pass

    def synchronize(self) -> None:
        if self._seconds is None:
            steps.sync(wait=True)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds."""
        if self._seconds is None or end_event._seconds is None:
            raise ValueError("elapsed_time: both events need enable_timing=True, and a record().")
        return 1000 * (end_event._seconds - self._seconds)


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0) -> "Stream":
        return super().__new__(cls, torch.device("xla", index_of(device)))

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def synchronize(self) -> None:
        steps.sync(wait=True)

    def query(self) -> bool:
        self.synchronize()
        return True

    def wait_stream(self, stream: Any) -> None:
        pass

    def wait_event(self, event: Any) -> None:
        pass

    def record_event(self, event: Any = None) -> Any:
        event = event or Event()
        event.record(self)
        return event


def current_stream(device: Device = None) -> Stream:
    return Stream(device)


def set_stream(stream: Stream) -> None:
    pass


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    yield
