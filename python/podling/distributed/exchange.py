"""What replicas, or the processes of an SPMD job, tell each other on the host."""

import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from podling import _engine
from podling.distributed import batches
from podling.job import job, signing, unpickling, watchdog
from podling.runtime import ranks, steps

T = TypeVar("T")

_FINISHED = b"\1"
_WAITING = b"\0"


_thread = threading.local()


def gather(tag: str, payload: bytes = b"", members: Sequence[int] = ()) -> list[bytes]:
    """Wait for all members, and return their payloads in order."""
    place = job.current().place()
    own, count = place.rank, place.count
    members = sorted(set(members)) or range(count)
    if own not in members or members[0] < 0 or members[-1] >= count:
        raise ValueError(
            f"rendezvous: expected replicas below {count} that include this one, {own}, "
            f"but got {list(members)}."
        )
    if len(members) == 1:
        return [payload]
    with watchdog.waiting(f"rendezvous {tag!r}"):
        messages = job.current().all_gather(_WAITING + payload, members)
    gone = [m for m, message in zip(members, messages, strict=True) if message == _FINISHED]
    if gone:
        raise RuntimeError(
            f"rendezvous: replica {own} waits at {tag!r}, but replica {gone[0]} has returned "
            "without reaching it. Every replica must make the same calls."
        )
    return [message[1:] for message in messages]


def finish() -> None:
    """Wait until all have finished. Those that wait for this one at a rendezvous raise."""
    everyone = range(job.current().place().count)
    _engine.leave_replicas(_engine.current_device())
    with watchdog.waiting(None):
        while set(job.current().all_gather(_FINISHED, everyone)) != {_FINISHED}:
            pass


def rendezvous(tag: str, payload: bytes | str = b"", replicas: Sequence[int] = ()) -> list[bytes]:
    if not isinstance(payload, bytes | bytearray | str):
        raise TypeError(f"rendezvous: expected a payload of bytes, got {type(payload).__name__}.")
    steps.sync()
    return gather(tag, payload.encode() if isinstance(payload, str) else bytes(payload), replicas)


def mesh_reduce(tag: str, data: Any, reduce_fn: Callable[[list[Any]], T]) -> T:
    """`reduce_fn` of the list of every replica's `data`, with tensors on the CPU."""
    steps.sync()
    file = io.BytesIO()
    torch.save(batches.to_cpu(data), file)
    return reduce_fn(list(map(_load, gather(tag, file.getvalue()))))


def _load(payload: bytes) -> Any:
    if signing.has_key() or job.current().is_dry_run or job.current().place().count == 1:
        return torch.load(io.BytesIO(payload), weights_only=False)
    try:
        return unpickling.Loader().value(memoryview(payload))
    except unpickling.NotAllowedError as error:
        raise TypeError(
            f"mesh_reduce: a job with no key exchanges only tensors, arrays and plain data, but "
            f"{error}. Set PODLING_JOB_KEY to one secret on every host, or start the job with "
            "`podling run`, which does."
        ) from None


@contextmanager
def host_lock() -> Iterator[None]:
    """Let the replicas of a host in one at a time."""
    if getattr(_thread, "holds_lock", False) or not ranks.replicated():
        yield
        return
    store, queue = job.store(), f"lock/{ranks.host_index()}"
    ticket = store.add(queue, 1)
    if ticket > 1:
        store.wait([f"{queue}/{ticket}"])
        store.delete_key(f"{queue}/{ticket}")
    _thread.holds_lock = True
    try:
        yield
    finally:
        _thread.holds_lock = False
        store.set(f"{queue}/{ticket + 1}", "")
