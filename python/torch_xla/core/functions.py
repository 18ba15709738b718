"""Collectives with gradients. Those of `xla_model` have them too."""

import torch

from podling import _collectives


def all_gather(value: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return _collectives.all_gather(value, dim)


def all_reduce(
    reduce_type: str, value: torch.Tensor, scale: float = 1.0, groups: _collectives.Groups = None
) -> torch.Tensor:
    return _collectives.all_reduce(reduce_type, value, scale, groups)
