"""Accelerate: its choice of device, its precision, gathers, clipping, loaders and datasets."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from itertools import chain
from typing import Any

import torch
from torch.utils.data import DataLoader

from podling.data import device_loader
from podling.data.iteration import CountingIterator
from podling.data.position import Position
from podling.data.sharded import ShardedDataset, is_sharded
from podling.distributed import collectives, exchange, shards
from podling.integrations import opt_in
from podling.integrations.import_hooks import on_import, patch
from podling.integrations.pytorch.data_loader import replace
from podling.runtime import ranks, steps

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NARROWING = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_PLACING = ("num_processes", "process_index", "torch_device_mesh")

_wants_cpu = ContextVar("wants_cpu", default=False)


@patch("accelerate.state", "is_torch_xla_available", everywhere=False)
def _is_available(original: Any, check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
    # The state sets XLA_USE_BF16 if it sees a TPU. Without one it acts as for any xla device.
    return not check_is_tpu and not _wants_cpu.get() and original(check_is_gpu=check_is_gpu)


@patch("accelerate.state", "PartialState._prepare_backend")
def _choose(original: Any, state: Any, cpu: bool = False, *rest: Any, **options: Any) -> Any:
    # Once torch_xla can be imported, Accelerate picks it even when it is asked for the CPU.
    token = _wants_cpu.set(cpu)
    try:
        return original(state, cpu, *rest, **options)
    finally:
        _wants_cpu.reset(token)


@patch("accelerate.state", "PartialState.__init__")
def _set_local_rank(original: Any, state: Any, *arguments: Any, **options: Any) -> None:
    # It reads LOCAL_RANK, which is not set without a launcher, and is one for all threads.
    is_new = not state._shared_state
    original(state, *arguments, **options)
    if is_new and state.backend == "xla":
        state.local_process_index = ranks.local_ordinal()


class _SharedState:
    """Accelerate has a state for each thread wherever torch_xla imports, for replicas in threads.
    On other devices all threads must see one."""

    def __init__(self, for_each_thread: Any) -> None:
        self._for_each_thread, self._shared = for_each_thread, dict[str, Any]()

    def __get__(self, instance: Any, owner: Any = None) -> dict[str, Any]:
        is_shared = self._shared or not opt_in.is_wanted()
        return self._shared if is_shared else self._for_each_thread.__get__(instance, owner)


def _share_states(module: Any) -> None:
    for kind in (module.PartialState, module.AcceleratorState, module.GradientState):
        if not isinstance(state := vars(kind)["_shared_state"], dict):
            kind._shared_state = _SharedState(state)


def _is_on_xla() -> bool:
    return sys.modules["accelerate.state"].PartialState().device.type == "xla"


@patch("accelerate.accelerator", "is_bf16_available", everywhere=False)
def _is_bf16_available(original: Callable[..., bool], *arguments: Any, **options: Any) -> bool:
    return _is_on_xla() or original(*arguments, **options)


@patch("accelerate.accelerator", "get_mixed_precision_context_manager")
def _autocast(original: Any, native_amp: bool = False, autocast_kwargs: Any = None) -> Any:
    # Where xla is a GPU, it would autocast "cuda".
    dtype = _DTYPES.get(sys.modules["accelerate.state"].AcceleratorState().mixed_precision)
    if not (native_amp and dtype and _is_on_xla()):
        return original(native_amp, autocast_kwargs)
    return torch.autocast("xla", dtype, **(autocast_kwargs.to_kwargs() if autocast_kwargs else {}))


@patch("accelerate.utils.launch", "prepare_tpu")
def _launch(original: Any, args: Any, given: dict[str, str], *rest: Any, **options: Any) -> Any:
    args, variables = original(args, dict(given), *rest, **options)
    variables = {k: v for k, v in variables.items() if k not in _NARROWING}
    if args.mixed_precision == "bf16":
        variables["ACCELERATE_MIXED_PRECISION"] = "bf16"
    return args, given | variables


@patch("accelerate.utils.operations", "_tpu_gather")
def _gather(original: Callable[[Any], Any], data: Any) -> Any:
    if ranks.world_size() > 1:
        return original(data)
    # With one replica a copy will do, which unlike a collective is no program for each shape.
    copies = sys.modules["accelerate.utils.operations"].recursively_apply(
        lambda it: torch.atleast_1d(it).contiguous().clone(), data, error_on_other_type=True
    )
    steps.sync()
    return copies


@patch("accelerate.utils.operations", "gather_object")
def _gather_object(original: Callable[[Any], Any], object: Any) -> Any:
    if sys.modules["accelerate.state"].PartialState().distributed_type != "XLA":
        return original(object)
    if ranks.world_size() == 1:
        return object
    return exchange.mesh_reduce("gather_object", object, lambda parts: [*chain(*parts)])


@patch("accelerate.accelerator", "Accelerator.clip_grad_norm_")
def _clip_shards(
    original: Any, accelerator: Any, parameters: Any, max_norm: float, norm_type: float = 2
) -> Any:
    # Under torch_xla's FSDP, each replica would clip by the norm of its own shards.
    params = [parameters] if torch.is_tensor(parameters) else list(parameters)
    if not params or not all(map(collectives.is_shard, params)):
        return original(accelerator, params, max_norm, norm_type)
    accelerator.unscale_gradients()
    return shards.clip_grad_norm_(params, max_norm, norm_type, [None])


def _keep_loaders_in_step(module: Any) -> None:
    # gather_for_metrics and accumulate ask the inner loader whether this batch is its last. Read
    # ahead by a thread, it would say so at the wrong batch, and samples would be lost or repeated.
    if sys.modules["accelerate.utils.imports"]._torch_xla_available:
        module.MpDeviceLoaderWrapper.__bases__ = (device_loader.InStepLoader,)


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


@patch("accelerate.data_loader", "prepare_data_loader")
def _prepare(original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Accelerate would split each rank's part of a sharded dataset among all again."""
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
    options |= {"dataloader": replace(loader, dataset=part, batch_size=size, _iterator=None)}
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
    one = data._begin(loader.batch_size or 1, loader.drop_last)
    place, start, _, step = one.spec
    if skipped:  # the pass begins behind them, without reading them
        start = Position(start.epoch).after(skipped * step, place.world)
        one.spec = one.spec._replace(start=start, attempt=0)
    counted = CountingIterator(one)
    loader.iteration, loader.skip_batches, counted.batches = start.epoch, 0, original(loader)
    try:
        with cursor.opened(one):
            for batch in counted:
                if loader.end_of_dataloader and loader.batch_size:
                    loader.remainder = data._real_in_last_step(one.spec)
                yield batch
    finally:
        loader.skip_batches = skipped


@patch("accelerate.data_loader", "DataLoaderShard.__iter__")
def _iterate(original: Callable[..., Any], loader: Any) -> Iterator[Any]:
    data = loader.dataset
    return _batches(original, loader, data) if is_sharded(data) else original(loader)


on_import("accelerate.state", _share_states)
on_import("accelerate.data_loader", _keep_loaders_in_step)
