"""Usually imported as `xser`."""

from podling.distributed.batches import TensorReference
from torch_xla._internal.serialization import load, save

__all__ = ["TensorReference", "load", "save"]
