"""Mixed precision under torch_xla's signatures, on PyTorch's own classes."""

from collections.abc import Callable
from typing import Any

import torch


class autocast(torch.autocast):
    """`torch.autocast` for a device. On xla the default dtype is bfloat16."""

    def __init__(
        self,
        device: torch.device | str,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        cache_enabled: bool = True,
    ) -> None:
        super().__init__(torch.device(device).type, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """Loss scaling for float16. With a fused or syncfree optimizer it never reads the device."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__("xla", init_scale, growth_factor, backoff_factor, growth_interval, enabled)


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
