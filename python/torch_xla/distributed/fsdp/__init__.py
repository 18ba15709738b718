"""`checkpoint_module`, and the names of the first FSDP wrapper, which raise."""

from podling.compile.rematerialization import checkpoint_module
from torch_xla._internal.first_fsdp import (
    XlaFullyShardedDataParallel,
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)
from torch_xla._submodules import on_demand

__getattr__ = on_demand(__name__)

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "consolidate_sharded_state_dicts",
]
