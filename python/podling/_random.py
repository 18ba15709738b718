"""The state of a device's default generator, as the one integer that torch_xla programs expect."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from podling import _device_module, _engine
from podling._devices import index_of


def get_rng_state(device: torch.device | str | None = None) -> int:
    """The seed whose stream is what remains of this device's."""
    _initial_seed, seed_of_rest = _device_module.get_rng_state(device).view(torch.int64).tolist()
    return int(seed_of_rest)


@contextmanager
def fork_rng(device: torch.device | str | None = None, enabled: bool = True) -> Iterator[None]:
    """Put the device's generator back afterwards."""
    index = index_of(device)
    state = _device_module.get_rng_state(index)
    try:
        yield
    finally:
        if enabled:
            _device_module.set_rng_state(state, index)


def set_rng_state(seed: int, device: torch.device | str | None = None) -> None:
    _engine.default_generator(index_of(device)).manual_seed(int(seed))
