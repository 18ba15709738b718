"""Usually imported as `xmp`."""

from podling.distributed.spawn import MpModelWrapper, MpSerialExecutor, spawn

__all__ = ["MpModelWrapper", "MpSerialExecutor", "spawn"]
