"""`torch.xla.amp`, with the signatures of `torch.cuda.amp`."""

import torch


class autocast(torch.autocast):
    """Its default is float16, as a script for CUDA expects."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True
    ) -> None:
        super().__init__("xla", dtype, enabled, cache_enabled)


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
