"""Usually imported as `xm`."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch

from podling import (
    _batches,
    _collectives,
    _devices,
    _engine,
    _exchange,
    _memory,
    _plugins,
    _presentation,
    _random,
    _ranks,
    _recomputing,
    _saving,
    _steps,
)

REDUCE_SUM, REDUCE_MUL, REDUCE_AND = "sum", "mul", "and"
REDUCE_OR, REDUCE_MIN, REDUCE_MAX = "or", "min", "max"

mark_step = _steps.sync
add_step_closure = _steps.add_step_closure
RateTracker = _steps.RateTracker
get_memory_info = _memory.get_memory_info
optimization_barrier_ = _recomputing.optimization_barrier_

get_rng_state = _random.get_rng_state
set_rng_state = _random.set_rng_state
fork_rng = _random.fork_rng

set_replication = _devices.set_replication
get_local_ordinal = _ranks.local_ordinal
is_master_ordinal = _ranks.is_master_ordinal
master_print = _ranks.master_print
rendezvous = _exchange.rendezvous
mesh_reduce = _exchange.mesh_reduce

all_gather = _collectives.all_gather
all_reduce = _collectives.all_reduce
all_to_all = _collectives.all_to_all
broadcast_master_param = _collectives.broadcast_master_param
collective_broadcast = _collectives.collective_broadcast
collective_permute = _collectives.collective_permute
reduce_gradients = _collectives.reduce_gradients
reduce_scatter = _collectives.reduce_scatter
_fetch_gradients = _collectives.gradients_of
_maybe_convert_to_cpu = _batches.to_cpu


def get_ordinal(defval: int = 0) -> int:
    return _ranks.global_ordinal()


def xrt_world_size(defval: int = 1) -> int:
    return _ranks.world_size()


def send_cpu_data_to_device(
    datas: Any, device: torch.device | str, input_sharding: _batches.InputSharding = None
) -> Any:
    """A nested copy on the device. A tuple or a lone tensor comes back as a list."""
    _batches.check_input_sharding(input_sharding)
    listed = [datas] if torch.is_tensor(datas) else list(datas) if type(datas) is tuple else datas
    return _batches.to_device(listed, device, input_sharding)


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if devkind and devkind.upper() not in (_presentation.device_type(), _plugins.device_type()):
        raise RuntimeError(
            f"xla_device: asked for {devkind}, but the runtime is {_plugins.device_type()}. "
            f"Set PJRT_DEVICE={devkind}."
        )
    return _devices.device(n)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(device) for device in _devices.devices()[:max_devices]]


def xla_device_hw(device: torch.device | str) -> str:
    return _presentation.device_type() if torch.device(device).type == "xla" else "CPU"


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
    _collectives.reduce_gradients(optimizer, groups)
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        _steps.sync()
    return loss


def save(
    data: Any,
    file_or_path: str | os.PathLike[str] | IO[bytes],
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    """Save to a file, path or URL with CPU copies of all xla tensors. It waits for no replica."""
    if not master_only or _ranks.is_master_ordinal(local=not global_master):
        _saving.save(data, file_or_path)
    else:
        _saving.stand_by(data)
