"""Mixed precision under torch_xla's signatures, on PyTorch's own classes."""

import torch

from torch_xla.amp import syncfree as syncfree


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
