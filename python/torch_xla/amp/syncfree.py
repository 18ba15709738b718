"""Optimizers whose `step(found_inf=...)` skips an overflowed step without reading the device."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla._submodules import alias

alias(__name__, "adam", "adamw", "sgd")


class _SyncFree(torch.optim.Optimizer):
    """A fused optimizer, whose step the device skips if `found_inf` is 1."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options.update(foreach=None, fused=True)
        super().__init__(*args, **options)

    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, found_inf: torch.Tensor | None = None
    ) -> Any:
        if found_inf is None:
            return super().step(closure)
        self.found_inf = found_inf
        try:
            return super().step(closure)
        finally:
            del self.found_inf


class SGD(_SyncFree, torch.optim.SGD):  # type: ignore[misc]
    pass


class Adam(_SyncFree, torch.optim.Adam):  # type: ignore[misc]
    pass


class AdamW(_SyncFree, torch.optim.AdamW):  # type: ignore[misc]
    pass
