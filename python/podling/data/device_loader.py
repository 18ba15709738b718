"""Loaders that read and upload batches while the device computes."""

import contextlib
import itertools
import queue
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from podling.data.iteration import CountingIterator
from podling.distributed.batches import InputSharding, check_input_sharding, to_device
from podling.runtime import steps
from podling.runtime.devices import index_of

_POLL_SECONDS = 0.05
_JOIN_SECONDS = 5  # a thread that is stuck in the dataset for longer ends when that returns

# Each is called when a loop has got a batch, with the time in nanoseconds at which it asked.
wait_observers: list[Callable[[int], None]] = []


def _until_the_end(batches: Iterator[Any]) -> Iterator[Any]:
    """DataLoader lets a StopIteration from a dataset's __getitem__ pass for its own."""
    while True:
        try:
            yield next(batches)
        except StopIteration as stop:
            frames = traceback.walk_tb(stop.__traceback__)
            in_dataset = any(frame.f_code.co_name == "__getitem__" for frame, _ in frames)
            if in_dataset or "in __getitem__" in str(stop):  # the latter from a worker process
                raise RuntimeError("the dataset raised StopIteration for a sample") from stop
            return


class _End:
    def __init__(self, error: BaseException | None) -> None:
        self.error = error


class _Feed:
    """One pass over a loader, dealt to the devices in turn by a thread."""

    def __init__(
        self,
        loader: Iterable[Any],
        devices: Sequence[torch.device],
        depth: int,
        input_sharding: InputSharding,
    ) -> None:
        self.queues: dict[torch.device, queue.Queue[Any]] = {d: queue.Queue(depth) for d in devices}
        self.stopped = threading.Event()
        self._ended: set[torch.device] = set()
        # The caller's thread seeds the shuffle and forks the workers, as without this class.
        batches = iter(loader)
        self._counted: CountingIterator | None = None
        self._unread: Iterator[tuple[torch.device, Any]] | None = None
        if isinstance(batches, CountingIterator) and len(self.queues) == 1:
            self._counted = batches
            batches = self._counted.batches
        dealt = (
            (device, to_device(batch, device, input_sharding))
            for device, batch in zip(itertools.cycle(self.queues), _until_the_end(batches))
        )
        self.thread = None
        if self._counted is not None and self._counted.needs_loops_thread:
            self._unread = dealt
        else:
            self.thread = threading.Thread(None, self._fill, "podling-loader", [dealt], daemon=True)
            self.thread.start()

    def _put(self, device: torch.device, item: Any) -> None:
        while not self.stopped.is_set():
            with contextlib.suppress(queue.Full):
                return self.queues[device].put(item, timeout=_POLL_SECONDS)

    def _fill(self, dealt: Iterator[tuple[torch.device, Any]]) -> None:
        error = None
        try:
            while not self.stopped.is_set() and (item := next(dealt, None)):
                self._put(*item)
        except BaseException as raised:
            error = raised
        for device in self.queues:
            self._put(device, _End(error))

    def _next(self, device: torch.device) -> Any:
        while not self.stopped.is_set():
            if self._unread:
                try:
                    return next(self._unread, (device, _End(None)))[1]
                except BaseException as raised:
                    return _End(raised)
            with contextlib.suppress(queue.Empty):
                return self.queues[device].get(timeout=_POLL_SECONDS)
        return _End(None)

    def take(self, device: torch.device) -> Any:
        if device in self._ended:
            return _End(None)
        if isinstance(item := self._next(device), _End):
            self._ended.add(device)
        is_cut_short = isinstance(item, _End) and (item.error or self.stopped.is_set())
        if self._counted is not None and not is_cut_short:
            self._counted.count(has_ended=isinstance(item, _End))
        return item

    def stop(self) -> None:
        self.stopped.set()
        self._counted = None
        if self.thread and self.thread is not threading.current_thread():
            self.thread.join(_JOIN_SECONDS)


class ParallelLoader:
    """One pass over `cpu_loader`, with batches uploaded ahead and a sync between them."""

    def __init__(
        self,
        cpu_loader: Iterable[Any],
        devices: Sequence[torch.device | str],
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: InputSharding = None,
    ) -> None:
        if not devices or min(batches_per_execution, device_prefetch_size) < 1:
            raise ValueError(
                "ParallelLoader: expected at least one device, and batches_per_execution and "
                "device_prefetch_size of at least 1."
            )
        check_input_sharding(input_sharding)
        self._loader, self._input_sharding = cpu_loader, input_sharding
        self.batches_per_execution = batches_per_execution
        resolved = [torch.device("xla", index_of(device)) for device in devices]
        self._feed = _Feed(cpu_loader, resolved, device_prefetch_size, input_sharding)
        # The thread does not refer to this object, so dropping it, as `break` does, ends both.
        self.close = weakref.finalize(self, self._feed.stop)

    def per_device_loader(self, device: torch.device | str) -> "PerDeviceLoader":
        resolved = torch.device("xla", index_of(device))
        if resolved not in self._feed.queues:
            raise ValueError(
                f"per_device_loader: expected one of {[str(d) for d in self._feed.queues]}, "
                f"but got {resolved}."
            )
        return PerDeviceLoader(self, resolved)

    def per_device_samples(self) -> int:
        return len(self._loader) // len(self._feed.queues)  # type: ignore[arg-type]

    def send_cpu_data_to_device(self, batches: Any, device: torch.device | str) -> Any:
        return to_device(batches, device, self._input_sharding)

    def next_item(self, device: torch.device | str) -> Any:
        """The device's next batch, with no sync. None once there are no more."""
        item = self._feed.take(self.per_device_loader(device)._device)
        if not isinstance(item, _End):
            return item
        if item.error:
            raise item.error
        return None


class PerDeviceLoader:
    def __init__(self, loader: ParallelLoader, device: torch.device) -> None:
        self._loader = loader
        self._device = device
        self._taken = 0
        self._ended = False

    def __iter__(self) -> "PerDeviceLoader":
        return self

    def __len__(self) -> int:
        devices, count = list(self._loader._feed.queues), len(self._loader._loader)  # type: ignore[arg-type]
        return len(range(devices.index(self._device), count, len(devices)))

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        due = self._taken % self._loader.batches_per_execution == 0
        if due:
            steps.sync()
        start = time.time_ns()
        item = self._loader._feed.take(self._device)
        for observe in wait_observers:
            observe(start)
        if not isinstance(item, _End):
            self._taken += 1
            return item
        self._ended = True
        if item.error:
            raise item.error
        if not due:
            steps.sync()
        raise StopIteration

    next = __next__


class MpDeviceLoader:
    """Wraps a loader for one device, for any number of epochs. See ParallelLoader's options."""

    def __init__(self, loader: Iterable[Any], device: torch.device | str, **kwargs: Any) -> None:
        self._loader = loader
        self._device = device
        self._parallel_loader_kwargs = kwargs

    def __iter__(self) -> PerDeviceLoader:
        one_pass = ParallelLoader(self._loader, [self._device], **self._parallel_loader_kwargs)
        return one_pass.per_device_loader(self._device)

    def __len__(self) -> int:
        return len(self._loader)  # type: ignore[arg-type]

    def __getattr__(self, name: str) -> Any:
        # Frameworks ask a loader for these. The inner one's state would be ahead of the loop.
        if name not in ("batch_size", "batch_sampler", "dataset", "drop_last", "sampler"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._loader, name)


class InStepLoader(MpDeviceLoader):
    """Reads each batch when it is asked for, for a loader whose position others look at."""

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        input_sharding = self._parallel_loader_kwargs.get("input_sharding")
        steps.sync()
        for batch in self._loader:
            yield to_device(batch, self._device, input_sharding)
            steps.sync()
