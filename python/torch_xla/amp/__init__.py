"""Mixed precision under torch_xla's signatures, on PyTorch's own classes."""

import torch

from podling.runtime.amp import GradScaler as GradScaler
from torch_xla._submodules import alias
from torch_xla.amp import syncfree as syncfree

alias(__name__, "autocast_mode")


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
