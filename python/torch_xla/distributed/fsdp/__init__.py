"""`checkpoint_module`, and the names of the first FSDP wrapper, which raise."""

from typing import Any

from torch import nn

from podling.compile.rematerialization import checkpoint_module
from torch_xla._submodules import on_demand
from torch_xla.distributed.fsdp.state_dict_utils import (
    REPLACEMENT,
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


class XlaFullyShardedDataParallel(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "XlaFullyShardedDataParallel: Podling shards models through SPMD only. Call "
            f"torch_xla.runtime.use_spmd() and wrap the model in {REPLACEMENT}. "
            "With Transformers, set xla_fsdp_v2 in fsdp_config."
        )
