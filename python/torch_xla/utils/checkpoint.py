"""Activation checkpointing."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from podling.compile.rematerialization import checkpoint as checkpoint
from podling.runtime import rng
from podling.runtime.devices import is_xla


class CheckpointFunction:
    @staticmethod
    def apply(run_function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return checkpoint(run_function, *args, preserve_rng_state=preserve_rng_state)


def get_device_states(*args: Any) -> tuple[list[torch.device], list[int]]:
    """The devices of the xla tensors among `args`, and the states of their generators."""
    devices = list(dict.fromkeys(it.device for it in args if is_xla(it)))
    return devices, list(map(rng.get_rng_state, devices))


def set_device_states(devices: Sequence[torch.device], states: Sequence[int]) -> None:
    for device, state in zip(devices, states, strict=True):
        rng.set_rng_state(state, device)
