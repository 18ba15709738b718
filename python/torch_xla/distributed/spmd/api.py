"""What PyTorch's `distribute_tensor` and `distribute_module` call."""

from typing import Any

from podling.parallel import automatic
from podling.spmd.dtensor import xla_distribute_module, xla_distribute_tensor

__all__ = ["auto_policy", "xla_distribute_module", "xla_distribute_tensor"]


def auto_policy(mod_name: str, mod: Any, mesh: Any) -> None:
    """A `partition_fn` that stands for `use_spmd(auto=True)`."""
    automatic.use_spmd(auto=True)
