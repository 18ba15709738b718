"""What replicas, or the processes of an SPMD job, tell each other on the host."""

import collections
import io
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch

from podling.distributed import batches
from podling.job import job, watchdog
from podling.runtime import ranks, steps, topology

T = TypeVar("T")

_CHUNK = 4 << 20  # the store refuses values of 8 MiB
_FINISHED = b"\1"
_WAITING = b"\0"


class _State(threading.local):
    def __init__(self) -> None:
        self.rounds: collections.Counter[str] = collections.Counter()
        self.has_turn = False


_state = _State()


def place() -> tuple[int, int]:
    """This thread's number among those that exchange, and their count."""
    if ranks.replicated():
        return ranks.global_ordinal(), ranks.world_size()
    # Hosts on which neither `launch` nor SPMD has been asked for each work alone.
    count = job.process().count if ranks.is_spmd() else 1
    return (topology.process_index() if count > 1 else 0), count


def _all_gather(message: bytes, members: Sequence[int]) -> list[bytes]:
    store, own = job.store(), place()[0]
    group = ",".join(map(str, members)) if len(members) < place()[1] else "all"
    _state.rounds[group] += 1
    prefix = f"exchange/{group}/{_state.rounds[group]}"
    chunks = [message[i : i + _CHUNK] for i in range(0, len(message), _CHUNK)]
    for i, chunk in enumerate(chunks):
        store.set(f"{prefix}/{own}/{i}", chunk)  # type: ignore[arg-type]
    store.set(f"{prefix}/{own}", str(len(chunks)))

    heads = [f"{prefix}/{member}" for member in members]
    counts = [int(count) for count in store.multi_get(heads)]
    keys = [[f"{head}/{i}" for i in range(n)] for head, n in zip(heads, counts, strict=True)]
    messages = [b"".join(store.multi_get(parts)) for parts in keys]
    if store.add(f"{prefix}/read", 1) == len(members):
        for key in (f"{prefix}/read", *heads, *(key for parts in keys for key in parts)):
            store.delete_key(key)
    return messages


def gather(tag: str, payload: bytes = b"", members: Sequence[int] = ()) -> list[bytes]:
    """Wait for all members, and return their payloads in order."""
    own, count = place()
    members = sorted(set(members)) or range(count)
    if own not in members or members[0] < 0 or members[-1] >= count:
        raise ValueError(
            f"rendezvous: expected replicas below {count} that include this one, {own}, "
            f"but got {list(members)}."
        )
    if len(members) == 1:
        return [payload]
    with watchdog.waiting(f"rendezvous {tag!r}"):
        messages = _all_gather(_WAITING + payload, members)
    gone = [m for m, message in zip(members, messages, strict=True) if message == _FINISHED]
    if gone:
        raise RuntimeError(
            f"rendezvous: replica {own} waits at {tag!r}, but replica {gone[0]} has returned "
            "without reaching it. Every replica must make the same calls."
        )
    return [message[1:] for message in messages]


def finish() -> None:
    """Wait until all have finished. Those that wait for this one at a rendezvous raise."""
    with watchdog.waiting(None):
        while any(it != _FINISHED for it in _all_gather(_FINISHED, range(place()[1]))):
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
    payloads = gather(tag, file.getvalue())
    return reduce_fn([torch.load(io.BytesIO(it), weights_only=False) for it in payloads])


@contextmanager
def turn() -> Iterator[None]:
    """Let the replicas of a host in one at a time."""
    if _state.has_turn or not ranks.replicated():
        yield
        return
    store, queue = job.store(), f"turn/{ranks.host_index()}"
    ticket = store.add(queue, 1)
    if ticket > 1:
        store.wait([f"{queue}/{ticket}"])
        store.delete_key(f"{queue}/{ticket}")
    _state.has_turn = True
    try:
        yield
    finally:
        _state.has_turn = False
        store.set(f"{queue}/{ticket + 1}", "")
