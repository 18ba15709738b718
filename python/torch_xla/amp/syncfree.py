"""Optimizers whose `step(found_inf=...)` skips an overflowed step without reading the device."""

from podling._amp import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW"]
