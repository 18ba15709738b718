"""DLPack by way of the host. Device values are immutable, so these copy and never share."""

from typing import Any

import torch
import torch.utils.dlpack

from podling.runtime.devices import require_xla


def to_dlpack(xla_tensor: torch.Tensor) -> Any:
    """A capsule that holds a CPU copy."""
    require_xla("to_dlpack", xla_tensor)
    return torch.utils.dlpack.to_dlpack(xla_tensor.detach().cpu())


def from_dlpack(ext_tensor: Any) -> torch.Tensor:
    """A copy on the default xla device, of a capsule or of an object with `__dlpack__`."""
    if isinstance(ext_tensor, torch.Tensor):
        return ext_tensor.detach().to("xla", copy=True)
    return torch.utils.dlpack.from_dlpack(ext_tensor).to("xla")
