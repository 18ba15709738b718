"""Collectives with gradients. Those of `xla_model` have them too."""

import torch

from podling.distributed import collectives


def all_gather(value: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return collectives.all_gather(value, dim)


def all_reduce(
    reduce_type: str, value: torch.Tensor, scale: float = 1.0, groups: collectives.Groups = None
) -> torch.Tensor:
    return collectives.all_reduce(reduce_type, value, scale, groups)
