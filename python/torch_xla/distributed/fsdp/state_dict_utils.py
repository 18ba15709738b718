"""Names of the first FSDP wrapper, which raise."""

from torch_xla._internal.first_fsdp import (
    consolidate_sharded_model_checkpoints,
    consolidate_sharded_state_dicts,
)

__all__ = ["consolidate_sharded_model_checkpoints", "consolidate_sharded_state_dicts"]
