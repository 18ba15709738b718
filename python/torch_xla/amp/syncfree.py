"""Optimizers whose `step(found_inf=...)` skips an overflowed step without reading the device."""

from torch_xla._internal.amp import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
