"""Usually imported as `xs`."""

from podling.spmd.dtensor import xla_distribute_module, xla_distribute_tensor
from podling.spmd.manual_sharding import disable_manual_sharding, enable_manual_sharding, shard_as
from podling.spmd.mesh import HybridMesh, Mesh, get_1d_mesh, get_global_mesh, set_global_mesh
from podling.spmd.sharding import (
    ShardingSpec,
    ShardingType,
    XLAShard,
    XLAShardedTensor,
    clear_sharding,
    mark_sharding,
    mark_sharding_with_gradients,
)
from torch_xla._submodules import alias, on_demand
from torch_xla.distributed.spmd.api import auto_policy
from torch_xla.distributed.spmd.xla_sharding import (
    MarkShardingFunction,
    XLAPatchedLinear,
    annotate_custom_sharding,
    apply_backward_optimization_barrier,
    wrap_if_sharded,
    xla_patched_nn_linear_forward,
)

__getattr__ = on_demand(__name__)
alias(__name__, "xla_sharded_tensor")

__all__ = [
    "HybridMesh",
    "MarkShardingFunction",
    "Mesh",
    "ShardingSpec",
    "ShardingType",
    "XLAPatchedLinear",
    "XLAShard",
    "XLAShardedTensor",
    "annotate_custom_sharding",
    "apply_backward_optimization_barrier",
    "auto_policy",
    "clear_sharding",
    "disable_manual_sharding",
    "enable_manual_sharding",
    "get_1d_mesh",
    "get_global_mesh",
    "mark_sharding",
    "mark_sharding_with_gradients",
    "set_global_mesh",
    "shard_as",
    "wrap_if_sharded",
    "xla_distribute_module",
    "xla_distribute_tensor",
    "xla_patched_nn_linear_forward",
]
