"""FSDP among replicas, and its checkpoints."""

from podling.compile.rematerialization import checkpoint_module
from podling.distributed.fsdp import XlaFullyShardedDataParallel
from torch_xla._submodules import on_demand
from torch_xla.distributed.fsdp.state_dict_utils import (
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)

__getattr__ = on_demand(__name__)

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "consolidate_sharded_state_dicts",
]
