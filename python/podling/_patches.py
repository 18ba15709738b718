"""Every change that Podling makes to PyTorch's Python code, each where PyTorch offers no hook."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _foreach_utils

from podling import _engine


def _replace(original: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Rebind a function in each module of torch that has imported it by name."""
    functools.update_wrapper(replacement, original)
    for name, module in list(sys.modules.items()):
        in_torch = name.partition(".")[0] == "torch"
        if in_torch and getattr(module, "__dict__", {}).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


def _list_xla_in(devices: Callable[[], list[str]]) -> None:
    _replace(devices, lambda: [*devices(), "xla"])


def _seed_xla_with_torch() -> None:
    # torch.manual_seed and torch.seed call this for the one backend that is built out of tree.
    seed_custom_device = torch.random._seed_custom_device

    def seed_devices(seed: int) -> None:
        seed_custom_device(seed)
        _engine.seed_all(int(seed) % 2**64)

    _replace(seed_custom_device, seed_devices)


def apply() -> None:
    # Optimizers take their foreach form only on the devices of this list.
    _list_xla_in(_foreach_utils._get_foreach_kernels_supported_devices)
    _seed_xla_with_torch()
