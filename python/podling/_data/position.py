"""A replica's rank and its place in an epoch, which its loader's workers read in shared memory."""

import os
import threading
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from podling import _engine, _exchange, _job, _ranks, _topology
from podling._data.order import Stages

MOST_STAGES = 200

_TRACKED, _UNTRACKED_PASS, _VALUES = range(3)

_everyone: "weakref.WeakSet[Cursors]" = weakref.WeakSet()


class Place(NamedTuple):
    rank: int
    world: int
    neighbours: int  # the ranks on this host, which share its cache


class Position(NamedTuple):
    epoch: int = 0
    stages: Stages = ()

    def split(self, world: int) -> tuple[Stages, int]:
        """What other world sizes consumed of this epoch, and what each rank of this one has."""
        if self.stages and self.stages[-1][0] == world:
            return self.stages[:-1], self.stages[-1][1]
        return self.stages, 0

    def after(self, samples: int, world: int) -> "Position":
        earlier, taken = self.split(world)
        return Position(self.epoch, (*earlier, (world, taken + samples)))


def _is_replica() -> bool:
    return _engine.started() and _ranks.replicated()


def find_place() -> Place:
    """Without starting the runtime, which a job on plain torch.distributed does not want."""
    if _is_replica():
        return Place(*_exchange.place(), _job.process().local_count * len(_engine.local_devices()))
    if _ranks.is_spmd() or _job.has_given_rank():
        process = _job.process()
        # By its devices, so that a row of the batch is the same wherever its host comes back.
        rank = _topology.process_index() if _ranks.is_spmd() and _engine.started() else process.rank
        return Place(rank, process.count, process.local_count)
    if dist.is_available() and dist.is_initialized():
        return Place(dist.get_rank(), dist.get_world_size(), 1)
    return Place(0, 1, 1)


class Cursor:
    def __init__(self, position: Position) -> None:
        self.start = position  # of the next pass
        self.reached = position
        size = _VALUES + len(Place._fields) + 2 + 2 * (MOST_STAGES + 1)
        self._board = torch.zeros(size, dtype=torch.int64, device="cpu").share_memory_()
        self.move(position)

    def move(self, position: Position, tracked: bool = False) -> None:
        """Has the next pass begin there, in persistent workers too."""
        self.start = self.reached = position
        stages = [number for stage in position.stages for number in stage]
        values = [tracked, False, *find_place(), position.epoch, len(stages), *stages]
        self._board.numpy()[: len(values)] = values

    def refresh_place(self) -> None:
        self._board.numpy()[_VALUES : _VALUES + len(Place._fields)] = find_place()

    def published(self) -> tuple[Place, Position]:
        rank, world, neighbours, epoch, count, *numbers = self._board[_VALUES:].tolist()
        stages = tuple(zip(numbers[:count:2], numbers[1:count:2], strict=True))
        return Place(rank, world, neighbours), Position(epoch, stages)

    @property
    def is_tracked(self) -> bool:
        return bool(self._board.numpy()[_TRACKED])

    @property
    def has_untracked_pass(self) -> bool:
        return bool(self._board.numpy()[_UNTRACKED_PASS])

    def note_untracked_pass(self) -> None:
        self._board.numpy()[_UNTRACKED_PASS] = True


class Cursors:
    """A cursor for each replica, since a dataset may be made before `launch` and shared by all."""

    def __init__(self, origin: Cursor | None = None) -> None:
        self._origin = origin  # that of the process that pickled or forked this one
        self._cursors: dict[tuple[int, int | None], Cursor] = {}
        self._forking = threading.local()
        _everyone.add(self)

    def own(self) -> Cursor:
        inherited = getattr(self._forking, "cursor", self._origin)
        if get_worker_info() is not None and inherited:
            return inherited  # a worker must not ask the runtime
        pid = os.getpid()
        key = (pid, _engine.current_device() if _is_replica() else None)
        if key not in self._cursors:
            forked = [it for (owner, _), it in list(self._cursors.items()) if owner != pid]
            earlier = self._cursors.get((pid, None)) or inherited or next(reversed(forked), None)
            self._cursors[key] = Cursor(earlier.start if earlier else Position())
        self._cursors[key].refresh_place()
        return self._cursors[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, (self.own(),)


def _before_fork() -> None:
    # A plain DataLoader calls nothing of its dataset before it starts the workers.
    for cursors in list(_everyone):
        cursors._forking.cursor = cursors.own()


os.register_at_fork(before=_before_fork)
