"""Mixed precision."""

from torch_xla._internal.amp import GradScaler, autocast
from torch_xla.amp import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]
