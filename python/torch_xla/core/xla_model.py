"""Usually imported as `xm`."""

import functools
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import IO, Any, TypedDict

import torch

from podling import _engine
from podling.checkpoint import torch_save
from podling.compile import rematerialization
from podling.distributed import batches, collectives, exchange, shards, transfers
from podling.job import topology
from podling.runtime import devices, memory, plugins, ranks, rng, steps, tpu_info
from podling.runtime.devices import index_of, real_devices
from torch_xla import _ops
from torch_xla.utils.utils import for_each_instance, for_each_instance_rewrite

XLA_LIB = _ops.library

REDUCE_SUM, REDUCE_MUL, REDUCE_AND = "sum", "mul", "and"
REDUCE_OR, REDUCE_MIN, REDUCE_MAX = "or", "min", "max"

mark_step = steps.sync
add_step_closure = steps.add_step_closure
RateTracker = steps.RateTracker
get_memory_info = memory.get_memory_info
optimization_barrier_ = rematerialization.optimization_barrier_

get_rng_state = rng.get_rng_state
set_rng_state = rng.set_rng_state
fork_rng = rng.fork_rng

set_replication = devices.set_replication
is_xla_tensor = devices.is_xla
get_local_ordinal = ranks.local_ordinal
is_master_ordinal = ranks.is_master_ordinal
master_print = ranks.master_print
rendezvous = exchange.rendezvous
mesh_reduce = exchange.mesh_reduce

all_gather = collectives.all_gather
all_reduce = collectives.all_reduce
all_to_all = collectives.all_to_all
broadcast_master_param = collectives.broadcast_master_param
collective_broadcast = collectives.collective_broadcast
collective_permute = collectives.collective_permute
reduce_gradients = collectives.reduce_gradients
reduce_scatter = collectives.reduce_scatter
send = transfers.send
recv = transfers.recv
_fetch_gradients = collectives.gradients_of
_maybe_convert_to_cpu = batches.to_cpu


class MemoryInfo(TypedDict):
    bytes_used: int
    bytes_limit: int


class ToXlaTensorArena:
    """Converts the selected tensors of a nested structure, in one call of `convert_fn`."""

    def __init__(self, convert_fn: Callable[..., Any], select_fn: Callable[[Any], bool]) -> None:
        self._convert, self._select = convert_fn, select_fn

    def transform(self, inputs: Any) -> Any:
        found: list[Any] = []
        for_each_instance(inputs, self._select, found.append)
        # By their order, as a DataWrapper may give other tensors the second time.
        pairs = iter(list(zip(found, found and self._convert(found), strict=True)))
        return for_each_instance_rewrite(inputs, self._select, lambda _: next(pairs)[1])


def check_view_sharing(obj: Any) -> None:
    """Raises if two tensors of a nested structure share memory."""
    owners: dict[int, torch.Tensor] = {}

    def check(t: torch.Tensor) -> None:
        if (other := owners.setdefault(t.untyped_storage()._cdata, t)) is not t:
            raise RuntimeError(
                f"check_view_sharing: tensors of the shapes {list(other.shape)} and "
                f"{list(t.shape)} share memory. Clone one of them."
            )

    for_each_instance(obj, lambda it: type(it) is torch.Tensor, check)


def xla_rendezvous(
    payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None
) -> list[bytes]:
    return exchange.rendezvous(tag or "xla_rendezvous", payload, ordinals or ())


def xla_replication_devices(local_devices: Sequence[torch.device | str] | None = None) -> list[str]:
    """The names of all the job's devices, in the order of their ordinals."""
    if local_devices and len(local_devices) != devices.device_count():
        raise RuntimeError(
            f"xla_replication_devices: expected all {devices.device_count()} device(s) of this "
            f"process, but got {list(local_devices)}."
        )
    return [devices.name_of(number) for number in range(topology.count())]


def get_stablehlo(tensors: Sequence[torch.Tensor] | None = None) -> str:
    """The program that would compute these tensors, or all that are pending. Nothing runs."""
    from podling.export import pending

    return pending.program(tensors)


def get_stablehlo_bytecode(tensors: Sequence[torch.Tensor] | None = None) -> bytes:
    from podling.export import bytecode

    return bytecode.serialize(get_stablehlo(tensors), None)


def get_ordinal(defval: int = 0) -> int:
    return ranks.global_ordinal()


def xrt_world_size(defval: int = 1) -> int:
    return ranks.world_size()


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str, input_sharding: batches.InputSharding = None
) -> Any:
    """A nested copy on the device. A tuple or a lone tensor comes back as a list."""
    batches.check_input_sharding(input_sharding)
    listed = [datas] if torch.is_tensor(datas) else list(datas) if type(datas) is tuple else datas
    return batches.to_device(listed, device, input_sharding)


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if devkind and devkind.upper() not in (tpu_info.device_type(), plugins.device_type()):
        raise RuntimeError(
            f"xla_device: asked for {devkind}, but the runtime is {plugins.device_type()}. "
            f"Set PJRT_DEVICE={devkind}."
        )
    return devices.device(n)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(device) for device in devices.devices()[:max_devices]]


def xla_device_hw(device: torch.device | str) -> str:
    return tpu_info.device_type() if torch.device(device).type == "xla" else "CPU"


def xla_device_kind(device: torch.device | str | None = None) -> str:
    return _engine.local_devices()[index_of(device)].kind


def xla_real_devices(devices: Sequence[torch.device | str] | None = None) -> list[str]:
    names = real_devices()
    return [names[index_of(it)] for it in devices or get_xla_supported_devices()]


def unlazy(tensors: Sequence[torch.Tensor]) -> None:
    """Compute `tensors`, and with them all else that is recorded."""
    _engine.flush()
    _engine.wait()


def do_on_ordinals(
    target: Callable[..., Any], data: Any = (), ordinals: Collection[int] | int = (0,)
) -> Any:
    """Call `target` with CPU copies of `data` on those replicas, while the others wait."""
    steps.sync()
    is_chosen = ranks.global_ordinal() in ([ordinals] if isinstance(ordinals, int) else ordinals)
    result = target(*batches.to_cpu(data)) if is_chosen else None
    exchange.rendezvous("do_on_ordinals")
    return result


def _bucketized(
    op: str, inputs: Any, dim: int, output: Any, collective: Callable[[Any], list[torch.Tensor]]
) -> list[torch.Tensor]:
    """Applies a collective of the first dimension along `dim`."""
    for given in (inputs, [] if output is None else output):
        if not isinstance(given, list) or not all(map(torch.is_tensor, given)):
            raise TypeError(f"{op}: expected a list of tensors, but got {type(given).__name__}.")
    if output is not None and len(output) != len(inputs):
        raise ValueError(f"{op}: expected {len(inputs)} outputs, but got {len(output)}.")
    results = [it.movedim(0, dim) for it in collective([it.movedim(dim, 0) for it in inputs])]
    return collectives._each(op, results, output, lambda it: it)


def all_gather_bucketized(
    input_list: list[torch.Tensor],
    dim: int = 0,
    groups: collectives.Groups = None,
    output: list[torch.Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[torch.Tensor]:
    gather = functools.partial(shards.all_gather, groups=groups, mib=bucket_cap_mb)
    return _bucketized("all_gather_bucketized", input_list, dim, output, gather)


def reduce_scatter_bucketized(
    reduce_type: str,
    input_list: list[torch.Tensor],
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: collectives.Groups = None,
    output: list[torch.Tensor] | None = None,
    pin_layout: bool = False,
    bucket_cap_mb: float = 160,
) -> list[torch.Tensor]:
    op = "reduce_scatter_bucketized"
    collectives._require_count(op, "shard_count", shard_count, collectives._groups(op, groups))
    scatter = functools.partial(
        shards.reduce_scatter, reduce_type, scale=scale, groups=groups, mib=bucket_cap_mb
    )
    return _bucketized(op, input_list, scatter_dim, output, scatter)


def all_reduce_bucketized_gradients(
    gradients: Sequence[torch.Tensor],
    scale: float,
    groups: collectives.Groups,
    pin_layout: bool,
    bucket_cap_mb: float = 0,
) -> None:
    for bucket in shards.buckets(gradients, bucket_cap_mb * 2**20):
        collectives.all_reduce("sum", [gradients[i] for i in bucket], scale, groups)


def wait_device_ops(devices: Sequence[str] = ()) -> None:
    """Wait for the work that has been started, on every device."""
    _engine.wait()


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: Sequence[Sequence[int]] | None = None,
    pin_layout: bool = True,
) -> Any:
    """Average the gradients over the replicas, then step the optimizer."""
    collectives.reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        steps.sync()
    return loss


def save(
    data: Any,
    file_or_path: str | os.PathLike[str] | IO[bytes],
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    """Save to a file, path or URL with CPU copies of all xla tensors. It waits for no replica."""
    if not master_only or ranks.is_master_ordinal(local=not global_master):
        torch_save.save(data, file_or_path)
    else:
        torch_save.stand_by(data)
