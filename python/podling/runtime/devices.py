"""The process's xla devices, and starting and awaiting their work."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from podling import _engine
from podling.job import topology
from podling.runtime import ranks, tpu_info
from podling_host.base.environment import variable
from podling_host.cluster import tpu_types

Device = torch.device | str | int | None


def device_count() -> int:
    return 1 if ranks.is_spmd() else len(_engine.local_devices())


def devices() -> list[torch.device]:
    return [torch.device("xla", index) for index in range(device_count())]


def name_of(number: int) -> str:
    return f"{tpu_info.device_type()}:{number}"


def device_attributes() -> list[dict[str, Any]]:
    """Of each device of the job. Those that play a TPU have its coordinates."""
    tpu, slices = tpu_info.simulated(), tpu_info.simulated_slices()
    fits = tpu and topology.count() <= slices * tpu.devices
    played = tpu_types.device_attributes(tpu) if tpu and fits else []
    if slices > 1:
        played = [it | {"slice_index": index} for index in range(slices) for it in played]
    return [
        {**(played[number] if played else {}), **info.attributes, "name": name_of(number)}
        for number, info in enumerate(_engine.global_devices())
    ]


def real_devices() -> list[str]:
    return [name_of(number) for number in topology.local_numbers()]


def device(index: int | None = None) -> torch.device:
    """The default xla device. An index makes that device the default."""
    _engine.set_device(_engine.current_device() if index is None else index)
    return torch.device("xla", _engine.current_device())


def is_xla(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_xla  # type: ignore[attr-defined]


def is_wrapper(value: Any) -> bool:
    """Whether it is a DTensor or the like, whose elements lie in other tensors."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__")


def require_xla(op: str, *values: Any) -> None:
    for value in values:
        if not is_xla(value):
            found = f"one on {value.device}" if torch.is_tensor(value) else type(value).__name__
            raise TypeError(
                f"{op}: expected an xla tensor, but got {found}. Call .to('xla') first."
            )


def index_of(device: Device) -> int:
    """The index of an xla device, however it is named; None means the default."""
    if device is None:
        return _engine.current_device()
    named = torch.device("xla", device) if isinstance(device, int) else torch.device(device)
    if named.type != "xla":
        raise ValueError(f"expected an xla device, got {named}")
    if named.index is None:
        return _engine.current_device()
    # A launcher's process has one device, which a script for CUDA names by its local rank.
    is_alias = named.index and str(named.index) == variable("LOCAL_RANK") and device_count() == 1
    return 0 if is_alias else named.index


def manual_seed(seed: int, device: torch.device | str | None = None) -> None:
    """Seed one device's generator, or with no device all of them."""
    if device is None:
        _engine.seed_all(int(seed) % 2**64)
    else:
        _engine.default_generator(index_of(device)).manual_seed(int(seed))


def set_replication(device: torch.device | str, devices: Sequence[torch.device | str]) -> None:
    """Make `device` the default. The launcher has chosen the replicas, so `devices` must agree."""
    own, named = index_of(device), sorted(index_of(each) for each in devices)
    everything, replicas = list(range(device_count())), ranks.world_size()
    if named != everything and (replicas > 1 or named not in ([], [own])):
        raise ValueError(
            f"set_replication: expected all {len(everything)} device(s) of this process, but got "
            f"{list(devices)}. Pass get_xla_supported_devices(); to work among some of the "
            "replicas, give the collectives `groups`."
        )
    _engine.set_device(own)
    if replicas == 1 and len(named) > 1:
        warnings.warn(
            f"set_replication: no launcher started this process, so it is the only replica and "
            f"uses xla:{own} of {len(named)} devices. To use all, start it with torch_xla.launch.",
            stacklevel=2,
        )
