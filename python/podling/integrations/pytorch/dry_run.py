"""Keeps PyTorch from spending disk on a dry run's placeholders, and from comparing them."""

import os
from typing import Any

import torch
from torch.nn.parallel import distributed as ddp
from torch.utils._pytree import tree_leaves

from podling import _engine
from podling.integrations.import_hooks import wrap
from podling.runtime.devices import is_xla

_MOST_WRITTEN_BYTES = 256 << 20


def _device_bytes(data: Any) -> int:
    def size(leaf: Any) -> int:
        if isinstance(leaf, torch.nn.Module | torch.optim.Optimizer):
            return _device_bytes(leaf.state_dict())
        return leaf.numel() * leaf.element_size() if is_xla(leaf) else 0

    return sum(map(size, tree_leaves(data)))


def is_large(data: Any) -> bool:
    return _device_bytes(data) > _MOST_WRITTEN_BYTES


def _save(original: Any, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    if not ((isinstance(f, str | os.PathLike) or hasattr(f, "seek")) and is_large(obj)):
        return original(obj, f, *args, **kwargs)
    _engine.flush()
    with torch.serialization.skip_data():  # a sparse file, which loads as zeros
        original(obj, f, *args, **kwargs)


def apply() -> None:
    wrap(torch.serialization, "save", _save)
    wrap(ddp, "_verify_param_shape_across_processes", lambda *_, **__: None, everywhere=False)
