"""A replica's rank and its place in an epoch, which its loader's workers read in shared memory."""

from typing import NamedTuple

import torch

from podling.data.order import Stages
from podling.job import job

MOST_STAGES = 200

_REMEMBERED = 64  # passes that only workers know of
_IS_TRACKED, _UNSEEN, _TOKENS = range(3)
_PLACE = _TOKENS + _REMEMBERED
_REST = _PLACE + 3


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


class IterationSpec(NamedTuple):
    """All that decides the samples of a pass."""

    place: Place
    start: Position
    attempt: int = 0  # from 1, the same samples come in another order, with other seeds
    step: int = 1  # the samples in a batch


class SharedState:
    """The next pass, for persistent workers too."""

    def __init__(self) -> None:
        size = _REST + 4 + 2 * (MOST_STAGES + 1)
        self._values = torch.zeros(size, dtype=torch.int64, device="cpu").share_memory_()

    def publish(self, spec: IterationSpec, is_tracked: bool = False) -> None:
        place, (epoch, stages), attempt, step = spec
        numbers = [number for stage in stages for number in stage]
        values = [*place, attempt, step, epoch, len(numbers), *numbers]
        self._values.numpy()[:_TOKENS] = is_tracked, 0
        self._values.numpy()[_PLACE : _PLACE + len(values)] = values

    def spec(self) -> IterationSpec:
        attempt, step, epoch, count, *numbers = self._values[_REST:].tolist()
        stages = tuple(zip(numbers[:count:2], numbers[1:count:2], strict=True))
        return IterationSpec(self.place, Position(epoch, stages), attempt, step)

    @property
    def place(self) -> Place:
        return Place(*self._values[_PLACE:_REST].tolist())

    def refresh_place(self) -> None:
        # Ranks follow the devices, so a row of the batch is the same wherever its host comes back.
        own = job.current().known_place()
        self._values.numpy()[_PLACE:_REST] = Place(own.rank, own.count, own.local_count)

    @property
    def has_unseen_pass(self) -> bool:
        """Whether workers have begun one that the loop's process knows nothing of."""
        return bool(self._values.numpy()[_UNSEEN])

    def number_of(self, token: int) -> int:
        """How many such passes came before the one whose workers all give this token."""
        values = self._values.numpy()
        if values[_IS_TRACKED]:
            return 0
        count = int(values[_UNSEEN])  # read once, so workers that race here write the same
        for number in range(max(0, count - _REMEMBERED), count):
            if values[_TOKENS + number % _REMEMBERED] == token:
                return number
        values[_TOKENS + count % _REMEMBERED] = token
        values[_UNSEEN] = count + 1
        return count
