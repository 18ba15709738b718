"""PyTorch's own GRU, which on xla is a loop."""

from torch.nn import GRU

__all__ = ["GRU"]
