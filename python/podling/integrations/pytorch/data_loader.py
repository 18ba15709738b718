"""A DataLoader tells its sharded dataset of each pass, is timed, and may outlive a SIGTERM."""

import copy
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from podling import _engine
from podling.data import seeding
from podling.data.cache import key_of
from podling.data.cursors import is_within_accelerate
from podling.data.iteration import CountingIterator
from podling.data.position import SharedState
from podling.data.sharded import is_sharded
from podling.diagnostics import timeline
from podling.integrations import opt_in
from podling.integrations.import_hooks import patch
from podling.job import termination


class _LoaderIterator(CountingIterator):
    """Stands in for a DataLoader's own."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("batches"), name)


def replace(loader: DataLoader[Any], **attributes: Any) -> DataLoader[Any]:
    loader = copy.copy(loader)
    vars(loader).update(attributes)  # a DataLoader refuses to be changed
    return loader


@patch("torch.utils.data", "DataLoader.__iter__")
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
    inner = replace(loader, dataset=told, generator=generator)

    counted = _LoaderIterator(it)
    counted.batches, loader._iterator = original(inner), inner._iterator
    counted.needs_loops_thread = not loader.num_workers and data._draws and seeding.may_borrow()
    return counted


@patch("torch.utils.data.dataloader", "_BaseDataLoaderIter.__next__")
def _time_as_input(original: Callable[[Any], Any], batches: Any) -> Any:
    start = time.time_ns()
    try:
        return original(batches)
    finally:
        timeline.add_input(start)


@patch("torch.utils.data.dataloader", "_BaseDataLoaderIter.__init__")
def _skip_pinning(original: Callable[..., None], batches: Any, loader: DataLoader[Any]) -> None:
    # An upload takes any memory, and PyTorch would warn that it has found no accelerator.
    is_needless = loader.pin_memory and opt_in.replaces_gpu()
    original(batches, replace(loader, pin_memory=False) if is_needless else loader)


def _init_worker(trainer: int, init_fn: Callable[[int], None] | None, worker: int) -> None:
    _engine.heed_sigterm_only_from(trainer)
    if init_fn is not None:
        init_fn(worker)


@patch("torch.utils.data.dataloader", "_MultiProcessingDataLoaderIter.__init__")
def _shield_workers(original: Callable[..., None], batches: Any, loader: DataLoader[Any]) -> None:
    if termination.shields_loader_workers():
        init_fn = functools.partial(_init_worker, os.getpid(), loader.worker_init_fn)
        loader = replace(loader, worker_init_fn=init_fn)
    original(batches, loader)
