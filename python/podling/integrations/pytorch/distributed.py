"""PyTorch's own distributed code, among replicas."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from podling.compile import regions
from podling.distributed import batch_norm
from podling.distributed.process_group import ProcessGroupXla
from podling.integrations.import_hooks import on_import, patch
from podling.runtime import ranks
from podling.runtime.devices import is_xla


class _UnlikeOnce(str):
    """A device type that fails its first comparison, by which PyTorch sends "xla" to SPMD."""

    is_first = True

    def __eq__(self, other: object) -> bool:
        is_first, self.is_first = self.is_first, False
        return not is_first and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


@contextlib.contextmanager
def _as_any_device(mesh: Any) -> Iterator[None]:
    mesh._device_type = _UnlikeOnce("xla")
    try:
        yield
    finally:
        mesh._device_type = "xla"


@patch("torch.distributed.device_mesh", "DeviceMesh.__init__")
def _make_mesh(
    original: Callable[..., None], mesh: Any, /, device_type: str, *args: Any, **options: Any
) -> None:
    if device_type != "xla" or not ranks.replicated():
        return original(mesh, device_type, *args, **options)
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    ranks.world_size()  # it starts the runtime, or PyTorch would choose a device by LOCAL_RANK
    with _as_any_device(mesh):
        original(mesh, mesh._device_type, *args, **options)


@patch("torch.distributed.tensor._api", "distribute_module")
@patch("torch.distributed.tensor._api", "distribute_tensor")
def _distribute(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    mesh = args[1] if len(args) > 1 else options.get("device_mesh")
    mesh = mesh or dist.device_mesh._mesh_resources.get_current_mesh()
    has_ranks = mesh.device_type == "xla" and ranks.replicated()
    with _as_any_device(mesh) if has_ranks else contextlib.nullcontext():
        return original(*args, **options)


@patch("torch.nn.modules.batchnorm", "SyncBatchNorm.forward")
def _normalize(original: Callable[..., Any], norm: Any, input: torch.Tensor) -> torch.Tensor:
    if not (is_xla(input) and norm.training and dist.is_initialized()):
        return original(norm, input)
    norm._check_input_dim(input)
    norm._check_non_zero_input_channels(input)
    return batch_norm.train(norm, input)


@patch("torch.nn.parallel", "DistributedDataParallel._pre_forward")
def _order_buckets(original: Callable[..., Any], ddp: Any, /, *args: Any, **options: Any) -> Any:
    """In its second step DDP reads rank 0's order of the gradients."""
    is_due = not torch.compiler.is_compiling() and regions.inside() and torch.is_grad_enabled()
    if is_due and not ddp._has_rebuilt_buckets and not ddp._join_config.enable:
        with regions.allowing_reads():
            ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()
    return original(ddp, *args, **options)


@patch("torch.distributed._state_dict_utils", "_broadcast_tensors")
def _broadcast_state(
    original: Callable[..., None], whole: Any, own: Any, keys: Any, device: Any, pg: Any = None
) -> None:
    group = pg or dist.group.WORLD
    if not isinstance(group, ProcessGroupXla):
        return original(whole, own, keys, device, pg)
    group._device_types = [device]
    try:
        original(whole, own, keys, device, pg)
    finally:
        del group._device_types


def _hide_process_group(dynamo: Any) -> None:
    """DDP's C++ calls its methods within a compiled call, where Dynamo would trace them."""
    for name, method in list(vars(ProcessGroupXla).items()):
        if inspect.isfunction(method) and not name.startswith(("_", "get")):
            setattr(ProcessGroupXla, name, dynamo.disable(method))


on_import("torch._dynamo", _hide_process_group)


def _join_shards(
    shards: list[torch.Tensor], output: torch.Tensor, *_: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """PyTorch's own writes them into the output, which here would cost a copy of it."""
    return torch.cat(shards).to(output.dtype), output


on_import(
    "torch.distributed.fsdp._fully_shard._fsdp_collectives",
    lambda module: module.lib.impl("all_gather_copy_in", _join_shards, "XLA"),
)
