"""Moves what `generate` passes around. An upload waits for its first use, and compiles nothing."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


def moved(values: Any, device: torch.device | str) -> Any:
    return tree_map_only(torch.Tensor, lambda it: it.to(device), values)
