"""Has a DataLoader tell its sharded dataset of each pass, for which PyTorch has no hook."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from podling.data import seeding
from podling.data.cache import key_of
from podling.data.cursors import is_within_accelerate
from podling.data.iteration import CountingIterator
from podling.data.position import SharedState
from podling.data.sharded import ShardedDataset, is_sharded


class _LoaderIterator(CountingIterator):
    """Stands in for a DataLoader's own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)


def with_dataset(loader: DataLoader[Any], data: ShardedDataset, **others: Any) -> DataLoader[Any]:
    loader = copy.copy(loader)
    vars(loader).update(dataset=data, **others)  # a DataLoader refuses to be changed
    return loader


def _iterate(original: Callable[..., Iterator[Any]], loader: DataLoader[Any]) -> Iterator[Any]:
    data = loader.dataset
    if not is_sharded(data):
        return original(loader)
    it = data._begin(loader.batch_size or 1, loader.drop_last)
    if not getattr(loader, "in_order", True):
        it.why_inexact = "its batches come in any order"
    if it.counter is None and is_within_accelerate():
        it.why_inexact = "Accelerate reads ahead of it"

    # The pass has its own copy of the dataset, which persistent workers keep for later ones.
    told: Any = copy.copy(data) if loader._iterator is None else loader._iterator._dataset
    told._shared = told._shared or SharedState()
    told._shared.publish(it.spec)
    # The workers' seed would be drawn from the loop's generator, once too often after a restart.
    seed = int(key_of(torch.initial_seed(), it.spec)[:15], 16)
    generator = loader.generator or torch.Generator().manual_seed(seed)
    inner = with_dataset(loader, told, generator=generator)

    counted = _LoaderIterator(it)
    counted.batches, loader._iterator = original(inner), inner._iterator
    counted.needs_loops_thread = not loader.num_workers and data._draws and seeding.may_borrow()
    return counted


def follow_data_loaders() -> None:
    original = DataLoader.__iter__

    @functools.wraps(original)
    def iterate(loader: DataLoader[Any]) -> Any:
        return _iterate(original, loader)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign, assignment]
