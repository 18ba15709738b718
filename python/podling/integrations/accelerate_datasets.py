"""Fits a sharded dataset into Accelerate, which would split each rank's part among all again."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch.utils.data import DataLoader

from podling.data.iteration import CountingIterator
from podling.data.position import Position
from podling.data.sharded import ShardedDataset, is_sharded
from podling.integrations import import_hooks
from podling.integrations.pytorch_data_loader import with_dataset

_PLACING = ("num_processes", "process_index", "torch_device_mesh")


def _place(prepare: Callable[..., Any], options: Mapping[str, Any]) -> tuple[int, int]:
    """Processes that split the model are given the same samples, so ask Accelerate which."""
    probe: DataLoader[int] = DataLoader([0])  # type: ignore[arg-type]
    sampler = prepare(probe, **{it: options[it] for it in _PLACING if it in options}).batch_sampler
    return getattr(sampler, "process_index", 0), getattr(sampler, "num_processes", 1)


def _save_position_with_state(prepared: Any, data: ShardedDataset) -> None:
    def state_dict() -> dict[str, Any]:
        cursor = data._cursors.own()
        position, following = cursor.position(), cursor.after_last_batch()
        # As with Accelerate's own loaders, what follows the last batch is a new epoch.
        return data._state(following or position)

    prepared.use_stateful_dataloader = True
    prepared.state_dict, prepared.load_state_dict = state_dict, data.load_state_dict


def _prepare(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    options = dict(inspect.signature(original).bind(*arguments, **keywords).arguments)
    loader = options["dataloader"]
    if not is_sharded(data := getattr(loader, "dataset", None)):
        return original(*arguments, **keywords)
    (rank, world), size = _place(original, options), loader.batch_size
    if world > 1 and (size is None or (options.get("split_batches") and size % world)):
        raise ValueError(
            f"prepare: a ShardedDataset's loader needs a batch_size on {world} processes, and with "
            f"split_batches a multiple of {world}, but has {size}."
        )
    if size and options.get("split_batches"):
        size //= world
    part = data._part(rank, world, size or 1, loader.drop_last, options.get("even_batches", True))
    options = {name: it for name, it in options.items() if name != "torch_device_mesh"}
    options |= {"dataloader": with_dataset(loader, part, batch_size=size, _iterator=None)}
    options |= {"num_processes": 1, "process_index": 0}
    options |= dict.fromkeys(
        ("split_batches", "dispatch_batches", "use_stateful_dataloader"), False
    )
    prepared = original(**options)
    if not part._is_held_out:  # which must be whole after a restart too
        _save_position_with_state(prepared, part)
    return prepared


def _batches(original: Callable[..., Any], loader: Any, data: ShardedDataset) -> Iterator[Any]:
    """Accelerate's loaders read a batch ahead, and name an epoch that they count from 0."""
    skipped, cursor = loader.skip_batches, data._cursors.own()
    if skipped and not cursor.opening:
        cursor.set_epoch(cursor.epoch)  # that of the pass that was left
    it = data._begin(loader.batch_size or 1, loader.drop_last)
    place, start, _, step = it.spec
    if skipped:  # the pass begins behind them, without reading them
        start = Position(start.epoch).after(skipped * step, place.world)
        it.spec = it.spec._replace(start=start, attempt=0)
    counted = CountingIterator(it)
    loader.iteration, loader.skip_batches, counted.batches = start.epoch, 0, original(loader)
    try:
        with cursor.opened(it):
            for batch in counted:
                if loader.end_of_dataloader and loader.batch_size:
                    loader.remainder = data._real_in_last_step(it.spec)
                yield batch
    finally:
        loader.skip_batches = skipped


def _iterate(original: Callable[..., Any], loader: Any) -> Iterator[Any]:
    data = loader.dataset
    return _batches(original, loader, data) if is_sharded(data) else original(loader)


def _adapt(accelerator: Any) -> None:
    loaders: Any = sys.modules["accelerate.data_loader"]
    import_hooks.wrap(loaders, "prepare_data_loader", _prepare)
    import_hooks.wrap(loaders.DataLoaderShard, "__iter__", _iterate)
    accelerator.prepare_data_loader = loaders.prepare_data_loader


def follow_accelerate() -> None:
    import_hooks.on_import("accelerate.accelerator", _adapt)
