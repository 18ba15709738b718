"""Mixed precision."""

from podling._amp import GradScaler, autocast
from torch_xla.amp import syncfree

__all__ = ["GradScaler", "autocast", "syncfree"]
