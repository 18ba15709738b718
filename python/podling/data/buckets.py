"""The lengths to which a library's batches are padded, and padding that needs no program."""

import weakref
from collections.abc import Hashable
from typing import Any

import torch

from podling import _engine
from podling.compile import regions
from podling.runtime.devices import is_xla
from podling_host.base.environment import flag, variable

# For each owner and key the first lengths, or None once there have been others.
_first_lengths = weakref.WeakKeyDictionary[Any, dict[Hashable, tuple[int, ...] | None]]()


def bucket(length: int) -> int:
    """8, 16, 24, 32, 48, 64, and from there four to each doubling: 80, 96, 112, 128, 160..."""
    step = 8 if length <= 32 else max(16, 1 << ((length - 1).bit_length() - 3))
    return -(-length // step) * step


def are_enabled() -> bool:
    # Code that is traced, transformed or replayed cannot pad on the host.
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or regions.inside():
        return False
    if torch._C._are_functorch_transforms_active() or _engine.Recorder.is_active():
        return False
    return variable("PODLING_PAD_BATCHES") is None or flag("PODLING_PAD_BATCHES")


def are_first(owner: Any, key: Hashable, lengths: tuple[int, ...]) -> bool:
    """Whether these are the lengths that it was first asked about."""
    return _first_lengths.setdefault(owner, {}).setdefault(key, lengths) == lengths


def have_varied(owner: Any, key: Hashable, lengths: tuple[int, ...]) -> bool:
    """Notes these lengths. While there have been no others, padding would only cost."""
    if not are_first(owner, key, lengths):
        _first_lengths[owner][key] = None
    return _first_lengths[owner][key] is None


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether the host can have its elements without ending the program that is being recorded."""
    return is_xla(tensor) and not _engine.is_pending(tensor)


def pad_right(tensor: torch.Tensor, size: int, value: float) -> torch.Tensor:
    """Pads the last dimension, if it can on the host: on the device each length is a program."""
    if tensor.size(-1) == size:
        return tensor
    source = tensor.cpu() if is_readable(tensor) else tensor
    padded = torch.nn.functional.pad(source, (0, size - tensor.size(-1)), value=value)
    padded = padded.to(tensor.device)
    if is_xla(tensor) and (sharding := _engine.sharding_of(tensor)):
        _engine.mark_sharding(padded, sharding)
    return padded
