"""`checkpoint_module`, and the names of the first FSDP wrapper, which raise."""

from podling._first_fsdp import (
    XlaFullyShardedDataParallel,
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)
from podling._recomputing import checkpoint_module
from podling._submodules import on_demand

__getattr__ = on_demand(__name__)

__all__ = [
    "XlaFullyShardedDataParallel",
    "checkpoint_module",
    "consolidate_sharded_model_checkpoints",
    "consolidate_sharded_state_dicts",
]
