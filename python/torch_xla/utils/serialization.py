"""Usually imported as `xser`."""

from podling._batches import TensorReference
from podling._serialization import load, save

__all__ = ["TensorReference", "load", "save"]
