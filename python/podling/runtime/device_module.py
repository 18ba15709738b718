"""`torch.xla`, through which checkpointing, `fork_rng` and autocast reach the device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from podling import _engine
from podling._engine import current_device as current_device
from podling._engine import started as is_initialized  # noqa: F401
from podling.runtime import devices, steps
from podling.runtime.devices import device_count as device_count
from podling.runtime.devices import index_of

Device = torch.device | str | int | None

# torch.utils.checkpoint saves the generator only if this is true. Generators need no client.
_initialized = True


def is_available() -> bool:
    return True


def is_bf16_supported() -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def set_device(device: Device) -> None:
    _engine.set_device(index_of(device))


@contextmanager
def device(device: Device) -> Iterator[None]:
    """Make `device` this thread's default for a while."""
    previous = _engine.exchange_device(index_of(device))
    try:
        yield
    finally:
        _engine.exchange_device(previous)


def synchronize(device: Device = None) -> None:
    steps.sync(wait=True)


def empty_cache() -> None:
    """Give back the memory that the CPU device keeps for its next step."""
    _engine.trim_heap()


def _generator(device: Device) -> torch.Generator:
    return _engine.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    devices.manual_seed(seed)


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
