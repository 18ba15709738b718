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
from podling.data.passes import Counted
from podling.data.position import Board
from podling.data.sharded import ShardedDataset, is_sharded


class _LoaderIterator(Counted):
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
    one = data._begin(loader.batch_size or 1, loader.drop_last)
    if not getattr(loader, "in_order", True):
        one.doubt = "its batches come in any order"
    if one.counter is None and is_within_accelerate():
        one.doubt = "Accelerate reads ahead of it"

    # The pass has its own copy of the dataset, which persistent workers keep for later ones.
    told: Any = copy.copy(data) if loader._iterator is None else loader._iterator._dataset
    told._board = told._board or Board()
    told._board.post(one.reading)
    # The workers' seed would be drawn from the loop's generator, once too often after a restart.
    seed = int(key_of(torch.initial_seed(), one.reading)[:15], 16)
    generator = loader.generator or torch.Generator().manual_seed(seed)
    inner = with_dataset(loader, told, generator=generator)

    counted = _LoaderIterator(one)
    counted.batches, loader._iterator = original(inner), inner._iterator
    counted.needs_loops_thread = not loader.num_workers and data._draws and seeding.may_borrow()
    return counted


def follow_data_loaders() -> None:
    original = DataLoader.__iter__

    @functools.wraps(original)
    def iterate(loader: DataLoader[Any]) -> Any:
        return _iterate(original, loader)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign, assignment]
