"""The process's xla devices, and starting and awaiting their work."""

from typing import Any

import torch

from podling import _engine, _ranks


def device_count() -> int:
    return 1 if _ranks.is_spmd() else len(_engine.local_devices())


def devices() -> list[torch.device]:
    return [torch.device("xla", index) for index in range(device_count())]


def real_devices() -> list[str]:
    return [f"{_engine.platform().upper()}:{info.id}" for info in _engine.local_devices()]


def device(index: int | None = None) -> torch.device:
    """The default xla device. An index makes that device the default."""
    _engine.set_device(_engine.current_device() if index is None else index)
    return torch.device("xla", _engine.current_device())


def is_xla(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == "xla"


def require_xla(op: str, *values: Any) -> None:
    for value in values:
        if not is_xla(value):
            found = f"one on {value.device}" if torch.is_tensor(value) else type(value).__name__
            raise TypeError(
                f"{op}: expected an xla tensor, but got {found}. Call .to('xla') first."
            )


def index_of(device: torch.device | str | int | None) -> int:
    """The index of an xla device, however it is named; None means the default."""
    if device is None:
        return _engine.current_device()
    named = torch.device("xla", device) if isinstance(device, int) else torch.device(device)
    if named.type != "xla":
        raise ValueError(f"expected an xla device, got {named}")
    return _engine.current_device() if named.index is None else named.index


def manual_seed(seed: int, device: torch.device | str | None = None) -> None:
    """Seed one device's generator, or with no device all of them."""
    if device is None:
        _engine.seed_all(int(seed) % 2**64)
    else:
        _engine.default_generator(index_of(device)).manual_seed(int(seed))
