"""The ranks that save together, and how they agree, from any thread and with no process group."""

import collections
import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from podling.distributed import exchange
from podling.job import job, watchdog

T = TypeVar("T")
R = TypeVar("R")

_LEAVING = timedelta(minutes=1)
_CHUNK = 4 << 20  # the store refuses values of 8 MiB
_KINDS = (FileNotFoundError, PermissionError, OSError, ValueError, TypeError)

_counts: collections.Counter[tuple[Any, ...]] = collections.Counter()


@dataclass(frozen=True)
class _Failure:
    kind: type[Exception]
    text: str

    @staticmethod
    def of(error: Exception, prefix: str = "") -> "_Failure":
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        return _Failure(kind, f"{prefix}{error}")


def _put(store: dist.Store, key: str, message: Any) -> None:
    data = pickle.dumps(message)
    for start in range(0, len(data), _CHUNK):
        store.set(f"{key}/{start}", data[start : start + _CHUNK])  # type: ignore[arg-type]
    store.set(key, str(len(data)))


def _chunks(store: dist.Store, key: str) -> list[str]:
    return [f"{key}/{start}" for start in range(0, int(store.get(key)), _CHUNK)]


def _get(store: dist.Store, key: str) -> Any:
    return pickle.loads(b"".join(store.multi_get(_chunks(store, key))))


def _delete(store: dist.Store, key: str) -> None:
    for part in (*_chunks(store, key), key):
        store.delete_key(part)


def _absent(store: dist.Store, keys: dict[int, str], patience: timedelta) -> list[int]:
    with contextlib.suppress(dist.DistStoreError):
        store.wait(list(keys.values()), patience)
        return []
    return [rank for rank, key in keys.items() if not store.check([key])]


def _gave_up(absent: list[int], patience: timedelta) -> RuntimeError:
    return RuntimeError(
        f"CheckpointManager: rank(s) {absent} did not join within {patience.total_seconds():.0f} "
        "s. Every replica or host must make the same calls, not only the master."
    )


def _place() -> tuple[int, int, bool]:
    """This rank, their count, and whether only torch.distributed knows of the others."""
    own, count = exchange.place()
    if count == 1 and dist.is_initialized() and dist.get_world_size() > 1:
        return dist.get_rank(), dist.get_world_size(), True
    return own, count, False


class Party:
    """Made by the thread that trains. Every rank makes the same ones for a purpose, in order."""

    def __init__(self, purpose: str, group: dist.ProcessGroup | None) -> None:
        self.own, count, self._through_group = _place()
        self.members = list(range(count))
        if group is not None:
            self.members = sorted(dist.get_process_group_ranks(group))
        self.leads = self.own == self.members[0]
        series = f"{purpose}/{hash(tuple(self.members))}"
        _counts[self.own, series] += 1
        self._prefix = f"checkpoints/{series}/{_counts[self.own, series]}"

    def connect(self) -> dist.Store:
        """For the calling thread alone."""
        if self._through_group:
            return dist.PrefixStore(
                self._prefix, dist.distributed_c10d._get_default_store().clone()
            )
        return dist.PrefixStore(self._prefix, job.store())

    def meet(
        self,
        name: str,
        work: Callable[[], T],
        decide: Callable[[list[T]], R],
        patience: timedelta = job.PATIENCE,
        undo: Callable[[], None] = lambda: None,
    ) -> R:
        """All do their `work`, and get what the first decides from the results. If one fails, the
        first calls `undo` instead. What one rank raises is raised on every rank."""
        errors: list[Exception] = []

        def guarded(action: Callable[[], Any]) -> Any:
            try:
                return action()
            except Exception as error:
                errors.append(error)
                return _Failure.of(error, f"the checkpoint failed on rank {self.own}: ")

        def conclude(results: list[Any]) -> Any:
            if failures := [it for it in results if isinstance(it, _Failure)]:
                undo()
                return failures[0]
            return guarded(lambda: decide(results))

        result = guarded(work)
        if len(self.members) == 1:
            outcome = conclude([result])
        elif self.leads:
            outcome = self._lead(name, result, conclude, patience)
        else:
            outcome = self._follow(name, result, patience)
        if isinstance(outcome, _Failure):
            raise errors[0] if errors else outcome.kind(outcome.text)
        return outcome

    def gather(self, call: str, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """The meeting that begins a `call`, to which a rank might never come."""
        is_watched = len(self.members) > 1 and not self._through_group
        patience = timedelta(seconds=job.stall_timeout())

        with contextlib.ExitStack() as waiting:

            def work_and_wait() -> T:
                result = work()
                if is_watched:
                    waiting.enter_context(watchdog.waiting(call))
                return result

            return self.meet("begin", work_and_wait, decide, patience)

    def _lead(
        self, name: str, result: Any, conclude: Callable[[list[Any]], Any], patience: timedelta
    ) -> Any:
        store, others = self.connect(), self.members[1:]
        if absent := _absent(store, {rank: f"{name}/{rank}" for rank in others}, patience):
            _put(store, f"{name}/outcome", _Failure.of(_gave_up(absent, patience)))
            raise _gave_up(absent, patience)
        outcome = conclude([result, *(_get(store, f"{name}/{rank}") for rank in others)])
        _put(store, f"{name}/outcome", outcome)
        self._part(store, name)
        return outcome

    def _follow(self, name: str, result: Any, patience: timedelta) -> Any:
        store = self.connect()
        _put(store, f"{name}/{self.own}", result)
        if absent := _absent(store, {self.members[0]: f"{name}/outcome"}, patience + _LEAVING):
            raise _gave_up(absent, patience + _LEAVING)
        outcome = _get(store, f"{name}/outcome")
        _delete(store, f"{name}/{self.own}")
        self._part(store, name)
        return outcome

    def _part(self, store: dist.Store, name: str) -> None:
        """Nobody leaves until all have heard, because the store may end with the first who does."""
        if store.add(f"{name}/heard", 1) == len(self.members):
            _delete(store, f"{name}/outcome")
            store.delete_key(f"{name}/heard")
            store.set(f"{name}/over", "")
            return
        with contextlib.suppress(dist.DistError):
            store.wait([f"{name}/over"], _LEAVING)
