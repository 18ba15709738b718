"""What PyTorch's `distribute_tensor` and `distribute_module` call."""

from collections.abc import Sequence
from typing import Any

import torch

from podling.parallel import automatic
from podling.spmd.dtensor import mesh_of, xla_distribute_module, xla_distribute_tensor
from podling.spmd.mesh import Mesh, PartitionSpec
from podling.spmd.sharding import spec_of_placements

__all__ = ["auto_policy", "xla_distribute_module", "xla_distribute_tensor"]


def auto_policy(mod_name: str, mod: Any, mesh: Any) -> None:
    """A `partition_fn` that stands for `use_spmd(auto=True)`."""
    automatic.use_spmd(auto=True)


def convert_to_xla_mesh(dt_mesh: Any) -> Mesh:
    return mesh_of("convert_to_xla_mesh", dt_mesh)


def convert_to_xla_partition_spec(tensor: torch.Tensor, placements: Sequence[Any]) -> PartitionSpec:
    spec = spec_of_placements("convert_to_xla_partition_spec", tensor, placements)
    return tuple(axes[0] if len(axes) == 1 else axes or None for axes in spec)
