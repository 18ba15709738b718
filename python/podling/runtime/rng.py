"""Saving the state of generators: a device's as the one integer of torch_xla, or all at once."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from podling import _engine
from podling.job import job
from podling.runtime import device_module, ranks
from podling.runtime.devices import index_of


def get_rng_state(device: torch.device | str | None = None) -> int:
    """The seed whose stream is what remains of this device's."""
    _initial_seed, seed_of_rest = device_module.get_rng_state(device).view(torch.int64).tolist()
    return int(seed_of_rest)


@contextmanager
def fork_rng(device: torch.device | str | None = None, enabled: bool = True) -> Iterator[None]:
    """Put the device's generator back afterwards."""
    index = index_of(device)
    state = device_module.get_rng_state(index)
    try:
        yield
    finally:
        if enabled:
            device_module.set_rng_state(state, index)


def set_rng_state(seed: int, device: torch.device | str | None = None) -> None:
    _engine.default_generator(index_of(device)).manual_seed(int(seed))


class RandomState:
    """The default generators of the device, torch, NumPy and Python, to put in a checkpoint.
    Each replica or host saves its own, under its rank."""

    def state_dict(self) -> dict[int, tuple[Any, ...]]:
        # Built-in types, which any torch.load accepts, in a tuple, which a checkpoint keeps whole.
        name, key, *rest = np.random.get_state()
        device, cpu = device_module.get_rng_state(), torch.get_rng_state()
        numpy = (name, np.asarray(key).tolist(), *rest)
        own = (device.tolist(), cpu.tolist(), numpy, random.getstate())
        return {job.current().place().rank: own}

    def load_state_dict(self, state_dict: Mapping[Any, tuple[Any, ...]]) -> None:
        """A rank that the saved run did not have follows its first under SPMD. A replica keeps its
        own generators, or it would draw what the first does."""
        saved = {int(rank): state for rank, state in state_dict.items()}
        rank, first = job.current().place().rank, saved[min(saved)]
        device, cpu, numpy, python = saved.get(rank, first)
        if ranks.is_spmd():
            device = first[0]  # all hosts feed one program
        if rank in saved or ranks.is_spmd():
            device_module.set_rng_state(torch.tensor(device, dtype=torch.uint8, device="cpu"))
            torch.set_rng_state(torch.tensor(cpu, dtype=torch.uint8, device="cpu"))
            np.random.set_state(numpy)
            random.setstate(python)
