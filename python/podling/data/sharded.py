"""The dataset that streams tar shards."""

import contextlib
import copy
import itertools
import json
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, TypeGuard, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from podling.data import catalog, order, seeding
from podling.data.bit_depth import Levels, checked_levels
from podling.data.cache import Cache, key_of
from podling.data.cursors import Cursors, callers
from podling.data.iteration import CountingIterator, Iteration, unknown_position
from podling.data.position import MOST_STAGES, IterationSpec, Place, Position, SharedState
from podling.data.reading import Reader
from podling.data.samples import SampleDecoder, Transform
from podling.runtime import ranks
from podling_host.storage import urls

T = TypeVar("T")

_STATE_VERSION = 1
_REMAINDERS = ("keep", "pad", "mask", "drop")
_FETCHER = "torch.utils.data._utils.fetch"  # where a DataLoader iterates over its dataset


def _at_least(least: int, name: str, value: Any) -> int:
    with contextlib.suppress(TypeError):
        if operator.index(value) >= least:
            return operator.index(value)
    raise ValueError(f"ShardedDataset: {name} must be a whole number from {least}, not {value!r}.")


class ShardedDataset(IterableDataset[Any]):
    """This rank's part of the shards at `url`, as `(content, label)`. See docs/guide/data.md.

    `batch_size` is the DataLoader's. `remainder` says what becomes of samples that do not fill a
    last step on every rank: they are kept as they are, padded with repeats, padded and each sample
    followed by whether it is real, or dropped. By default training pads and evaluation keeps.
    """

    def __init__(
        self,
        url: catalog.Source,
        split: str | None = None,
        *,
        batch_size: int = 1,
        transform: Transform = None,
        target_transform: Transform = None,
        shuffle: bool = True,
        seed: int = 0,
        remainder: Literal["keep", "pad", "mask", "drop"] | None = None,
        fields: Sequence[str] | None = None,
        decode: bool = True,
        levels: Levels | None = None,
        shuffle_shards: int = 4,
        cache_dir: urls.Url | None = None,
        cache_size: int | str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        if remainder is not None and remainder not in _REMAINDERS:
            raise ValueError(
                f"ShardedDataset: remainder must be one of {_REMAINDERS}, not {remainder!r}."
            )
        if (rank, world_size) != (None, None) and (
            _at_least(0, "rank", rank) >= _at_least(1, "world_size", world_size)
        ):
            raise ValueError(f"ShardedDataset: rank {rank} is not below world_size {world_size}.")
        self._url, self._given = url, (rank, world_size)
        self._batch_size = _at_least(1, "batch_size", batch_size)
        self._seed = _at_least(0, "seed", seed)
        self._mix = _at_least(1, "shuffle_shards", shuffle_shards) if shuffle else 0
        fields = [fields] if isinstance(fields, str) else fields
        cache = Cache(cache_dir, cache_size)
        found = catalog.find(url, split, cache)
        levels = found.levels if levels is None else checked_levels("levels", levels)
        decoder = SampleDecoder(fields, decode, transform, target_transform, levels)
        self._reader = Reader(found.shards, cache, decoder, remainder == "mask")
        self._draws = bool(transform or target_transform)
        self._counts = [shard.samples or 0 for shard in found.shards]
        self.classes, self.splits, self.num_samples = found.classes, found.splits, sum(self._counts)
        if not self.num_samples:
            raise ValueError(f"{url}: the shards hold no samples.")
        self._is_held_out = found.is_held_out
        self._remainder = remainder or ("keep" if found.is_held_out or not shuffle else "pad")
        self._may_be_uneven = remainder == "keep"
        self._is_padded_last = False
        self._cursors = Cursors()
        self._shared: SharedState | None = None  # in the copy that a DataLoader reads

    @property
    def epoch(self) -> int:
        return self._cursors.own().epoch

    def set_epoch(self, epoch: int) -> None:
        """Each epoch has its own order. Naming the current one keeps a restored position."""
        self._cursors.own().set_epoch(_at_least(0, "epoch", epoch))

    def _place(self) -> Place:
        found, (rank, world) = self._cursors.own().shared.place, self._given
        if rank is not None and world is not None:
            return found._replace(rank=rank, world=world)
        return found._replace(rank=0, world=1) if self._cursors.is_split_by_accelerate() else found

    def _part(
        self, rank: int, world: int, batch_size: int, drop_last: bool, is_even: bool
    ) -> "ShardedDataset":
        """With the same position, for a library that splits, and cuts the padding off a gather."""
        part = copy.copy(self)
        if world > 1 or self._given[0] is None:
            part._given = (rank, world)
        if world > 1 or self._batch_size > 1:
            part._batch_size = batch_size
        if drop_last:
            part._remainder = "drop"
        elif world > 1 and self._remainder in ("keep", "pad"):
            part._remainder, part._may_be_uneven = "pad" if is_even else "keep", True
        part._is_padded_last = world > 1 and part._remainder in ("pad", "mask")
        return part

    def _stop(self, total: int, place: Place, start: int = 0) -> int:
        if self._remainder == "keep":
            return max(start, order.share_size(total, place.rank, place.world))
        return order.length(total, place.world, start, self._batch_size, self._remainder != "drop")

    def __len__(self) -> int:
        """This rank's samples in a whole epoch."""
        return self._stop(self.num_samples, self._place())

    def _span(self, spec: IterationSpec) -> tuple[order.Order, list[order.Piece], int, int]:
        """What the ranks share in a pass, and where in its share this one starts and stops."""
        place, position, attempt, _ = spec
        if self._remainder == "drop" and not self._stop(self.num_samples, place):
            raise ValueError(
                f"ShardedDataset: the {self.num_samples} samples of {self._url} do not fill one "
                f"batch of {self._batch_size} on {place.world} rank(s). Lower batch_size, or "
                "pass remainder='pad'."
            )
        earlier, start = position.split(place.world)
        plan = order.Order(self._counts, self._seed, position.epoch, self._mix, attempt)
        pieces = plan.remaining(earlier)
        return plan, pieces, start, self._stop(order.size_of(pieces), place, start)

    def _real_in_last_step(self, spec: IterationSpec) -> int:
        """On all ranks together; 0 if that is all of them."""
        _, pieces, start, _ = self._span(spec)
        step = spec.step * spec.place.world
        left = order.size_of(pieces) - start * spec.place.world
        is_cut = self._is_padded_last or (spec.place.world == 1 and self._remainder != "drop")
        return left % step if is_cut else 0

    def _refuse_uneven(self, left: int, world: int, step: int) -> None:
        """A rank with a batch more would wait for ever in that batch's collectives."""
        if left > 0 and left % world and (left // world % step == 0 or ranks.is_spmd()):
            raise ValueError(
                f"ShardedDataset: {world} ranks cannot read {left:,} samples in like batches of "
                f"{step} without repeating some. Pass remainder='mask', which marks the repeats, "
                "or remainder='keep' if each rank may loop on its own."
            )

    def _begin(
        self, step: int | None, drop_last: bool = False, is_tracked: bool = False
    ) -> Iteration:
        """A pass in a loader's batches of `step`, or without one. A pass that is opening serves."""
        place = self._place()
        it = self._cursors.own().begin(is_tracked, place.world == 1 or not self._mix)
        size = step or it.spec.step
        it.spec = it.spec._replace(place=place, step=size)
        _, pieces, start, stop = self._span(it.spec)
        it.length = (stop - start + (0 if drop_last else size - 1)) // size
        if step and not is_tracked and self._remainder == "keep" and not self._may_be_uneven:
            self._refuse_uneven(order.size_of(pieces) - start * place.world, place.world, step)
        return it

    def _samples(self, spec: IterationSpec, turn: int) -> Iterator[Any]:
        plan, pieces, start, stop = self._span(spec)
        rank, world, neighbours = spec.place
        last = max(start, stop - self._batch_size) if self._is_padded_last else stop
        windows = plan.windows(pieces, rank, world, start, last)
        if last < stop:
            windows = itertools.chain(windows, plan.last_step(pieces, rank, world, last, stop))
        prefetch = self._reader.may_prefetch(neighbours, max(1, self._mix))
        return self._reader.samples(windows, turn, prefetch)

    def _spec_in_worker(self, loaders_seed: int) -> IterationSpec:
        number, place = self._cursors.number_in_worker(loaders_seed), self._place()
        start = self._cursors.own().shared.spec().start
        if not number:
            return IterationSpec(place, start)
        if place.world == 1:
            return IterationSpec(place, Position(start.epoch + number))
        return IterationSpec(place, Position(start.epoch), number)

    def __iter__(self) -> Iterator[Any]:
        if self._shared:
            spec = self._shared.spec()
            return self._samples(spec, spec.step)
        if info := get_worker_info():
            return self._samples(self._spec_in_worker(info.seed - info.id), self._batch_size)
        it = self._begin(None)
        if it.counter is None:
            it.is_wrapped = _FETCHER in callers() and callers()[0] != _FETCHER
        counted = CountingIterator(it)
        counted.batches = self._samples(it.spec, 1)
        counted.needs_loops_thread = self._draws and seeding.may_borrow()
        return counted

    def _step_of(self, loader: Any) -> int:
        """A DataLoader of this very dataset will tell its own."""
        while hasattr(loader, "_loader"):  # MpDeviceLoader
            loader = loader._loader
        if loader is self:
            return 1
        if isinstance(loader, DataLoader):
            if not is_sharded(loader.dataset) and (loader.batch_size or 1) != self._batch_size:
                raise ValueError(
                    f"track: the loader's batch_size is {loader.batch_size}, but the dataset's is "
                    f"{self._batch_size}. Give both the same."
                )
            if not getattr(loader, "in_order", True):
                raise ValueError("track: a position needs batches in order. Leave out in_order.")
        return self._batch_size

    def track(self, loader: Iterable[T]) -> Iterator[T]:
        """The batches of any loader of this dataset, from the current position. Each moves the
        position as it is handed over, and after the last the next epoch begins."""
        step, cursor = self._step_of(loader), self._cursors.own()
        begun = cursor.take_over() if isinstance(loader, Iterator) else None
        cursor.move((begun or cursor.start_point()).start)
        it = self._begin(step, is_tracked=True)
        it.spec = begun or it.spec
        counted = CountingIterator(it)
        cursor.publish(it.spec.start, is_tracked=True)
        try:
            with cursor.opened(it):
                # A DataLoader draws a seed here, which a resumed run would draw once too often.
                with torch.random.fork_rng([], seeding.may_borrow(), device_type="cpu"):
                    counted.batches = iter(loader)
                for batch in counted:
                    if not cursor.is_ahead(it):
                        raise RuntimeError("track: the epoch or position changed during a pass.")
                    yield batch
        finally:
            it.is_left = True
            if cursor.is_ahead(it):
                cursor.publish(it.position)

    def _identity(self) -> dict[str, Any]:
        shards = [
            it.entry.sha256 if it.entry else (it.size, it.samples) for it in self._reader.shards
        ]
        return {"shards": key_of(*shards), "seed": self._seed, "shuffle_shards": self._mix}

    def _state(self, position: Position) -> dict[str, Any]:
        place = {"epoch": position.epoch, "consumed": json.dumps(position.stages)}
        return {"version": _STATE_VERSION, **place, **self._identity()}

    def state_dict(self) -> dict[str, Any]:
        """The position. It is the same on every rank, and has the same keys at any time."""
        if get_worker_info() is not None:
            raise unknown_position("a worker, which reads ahead of it, was asked")
        return self._state(self._cursors.own().position())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"load_state_dict: expected a ShardedDataset's state of version {_STATE_VERSION}, "
                f"but got version {state.get('version')}."
            )
        stages = tuple((int(world), int(taken)) for world, taken in json.loads(state["consumed"]))
        changed = [name for name, value in self._identity().items() if state[name] != value]
        if stages and changed:
            raise ValueError(
                f"load_state_dict: this position within an epoch was saved with other "
                f"{' and '.join(changed)} than those of {self._url} now. Use the same, or leave "
                f"the position out and call set_epoch({state['epoch']})."
            )
        if len(stages) > MOST_STAGES:
            raise ValueError(
                f"load_state_dict: the world size may change {MOST_STAGES} times in an epoch. "
                f"Call set_epoch({state['epoch'] + 1}) in place of restoring the position."
            )
        self._cursors.own().move(Position(int(state["epoch"]), stages))


def is_sharded(data: Any) -> TypeGuard[ShardedDataset]:
    """A subclass with its own `__iter__` may leave samples out, as any wrapper may."""
    return isinstance(data, ShardedDataset) and type(data).__iter__ is ShardedDataset.__iter__
