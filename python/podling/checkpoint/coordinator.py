"""The ranks that save together, and how they agree, from any thread and with no process group."""

import collections
import contextlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist
from torch.distributed.checkpoint import planner

from podling.checkpoint import files, variants
from podling.job import job, network, unpickling, watchdog
from podling.job.messages import Messages

T = TypeVar("T")
R = TypeVar("R")

_LEAVING = timedelta(minutes=1)
_KINDS = (FileNotFoundError, PermissionError, OSError, ValueError, TypeError)

_counts: collections.Counter[tuple[Any, ...]] = collections.Counter()


@dataclass(frozen=True)
class _Failure:
    kind: type[Exception]
    text: str


def _load(message: bytes) -> Any:
    """A job may have no key, so only what the ranks have to tell each other."""
    plans = (planner.SavePlan, planner.WriteItem, planner.WriteItemType, planner.TensorWriteData)
    own = (planner.BytesIOWriteData, files.Record, variants.Variant, _Failure, RuntimeError)
    return unpickling.load_records(message, (*files.PARTS_OF_AN_INDEX, *plans, *own, *_KINDS))


def _gave_up(absent: list[int], timeout: timedelta) -> RuntimeError:
    return RuntimeError(
        f"CheckpointManager: rank(s) {absent} did not join within {timeout.total_seconds():.0f} "
        "s. Every replica or host must make the same calls, not only the master."
    )


class Coordinator:
    """Made by the thread that trains. Every rank makes the same ones for a purpose, in order."""

    def __init__(self, purpose: str, group: dist.ProcessGroup | None) -> None:
        own = job.current().place()
        in_group = job.in_process_group() if own.count == 1 else None
        self._through_group = in_group is not None  # only torch.distributed knows of the others
        self.rank, self.members = (in_group or own).rank, list(range((in_group or own).count))
        if group is not None:
            self.members = sorted(dist.get_process_group_ranks(group))
        self.is_leader = self.rank == self.members[0]
        series = f"{purpose}/{hash(tuple(self.members))}"
        _counts[self.rank, series] += 1
        self._prefix = f"checkpoints/{series}/{_counts[self.rank, series]}"

    def connect(self) -> dist.Store:
        """For the calling thread alone."""
        of_group = dist.distributed_c10d._get_default_store
        return dist.PrefixStore(
            self._prefix, of_group().clone() if self._through_group else job.store()
        )

    def gather(
        self,
        name: str,
        work: Callable[[], T],
        decide: Callable[[list[T]], R],
        timeout: timedelta = job.STORE_TIMEOUT,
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
                kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
                return _Failure(kind, f"the checkpoint failed on rank {self.rank}: {error}")

        def conclude(results: list[Any]) -> Any:
            if failures := [it for it in results if isinstance(it, _Failure)]:
                undo()
                return failures[0]
            return guarded(lambda: decide(results))

        result = guarded(work)
        if len(self.members) == 1 or job.current().is_dry_run:
            outcome = conclude([result] * len(self.members))
        else:
            outcome = self._exchange(name, result, conclude, timeout)
        if isinstance(outcome, _Failure):
            raise errors[0] if errors else outcome.kind(outcome.text)
        return outcome

    def begin(self, call: str, work: Callable[[], T], decide: Callable[[list[T]], R]) -> R:
        """The first `gather` of a `call`, to which a rank might never come."""
        is_watched = len(self.members) > 1 and not self._through_group
        timeout = timedelta(seconds=network.stall_timeout())

        with contextlib.ExitStack() as waiting:

            def work_and_wait() -> T:
                result = work()
                if is_watched:
                    waiting.enter_context(watchdog.waiting(call))
                return result

            return self.gather("begin", work_and_wait, decide, timeout)

    def _exchange(
        self, name: str, result: Any, conclude: Callable[[list[Any]], Any], timeout: timedelta
    ) -> Any:
        """The leader's message is the outcome, and each other's is its result."""
        store, (leader, *others) = self.connect(), self.members
        messages = Messages(store, f"{self._prefix}/{name}")
        if self.is_leader:
            if absent := messages.absent(others, timeout):
                failure = _Failure(RuntimeError, str(_gave_up(absent, timeout)))
                messages.put(leader, pickle.dumps(failure))
                raise _gave_up(absent, timeout)
            outcome = conclude([result, *map(_load, messages.get(others))])
            messages.put(leader, pickle.dumps(outcome))
        else:
            messages.put(self.rank, pickle.dumps(result))
            if absent := messages.absent([leader], timeout + _LEAVING):
                raise _gave_up(absent, timeout + _LEAVING)
            outcome = _load(*messages.get([leader]))
            messages.delete([self.rank])
        # Nobody leaves until all have heard, because the store may end with the first who does.
        if messages.release([leader], readers=len(self.members)):
            store.set(f"{name}/over", "")
        else:
            with contextlib.suppress(dist.DistError):
                store.wait([f"{name}/over"], _LEAVING)
        return outcome
