"""Usually imported as `xm`."""

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any

import torch

from podling import _devices, _engine, _plugins, _random, _saving

mark_step = _devices.sync
get_rng_state = _random.get_rng_state
set_rng_state = _random.set_rng_state
fork_rng = _random.fork_rng


def xla_device(n: int | None = None, devkind: str | None = None) -> torch.device:
    if devkind is not None and devkind.upper() != _plugins.device_type():
        raise RuntimeError(
            f"xla_device: asked for {devkind}, but the runtime is {_plugins.device_type()}. "
            f"Set PJRT_DEVICE={devkind}."
        )
    return _devices.device(n)


def get_xla_supported_devices(max_devices: int | None = None) -> list[str]:
    return [str(device) for device in _devices.devices()[:max_devices]]


def xla_device_hw(device: torch.device | str) -> str:
    return _plugins.device_type() if torch.device(device).type == "xla" else "CPU"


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
    """Step the optimizer. With one replica there are no gradients to average."""
    loss = optimizer.step(**(optimizer_args or {}))
    if barrier:
        _devices.sync()
    return loss


def save(
    data: Any,
    file_or_path: str | os.PathLike[str] | IO[bytes],
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    """Save with CPU copies of all xla tensors. The only replica is its own master."""
    _saving.save(data, file_or_path)
