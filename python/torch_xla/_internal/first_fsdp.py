"""The names of torch_xla's first FSDP wrapper. Frameworks import them even for the second."""

from typing import Any, NoReturn

from torch import nn

_REPLACEMENT = (
    "torch_xla.experimental.spmd_fully_sharded_data_parallel.SpmdFullyShardedDataParallel"
)


class XlaFullyShardedDataParallel(nn.Module):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError(
            "XlaFullyShardedDataParallel: Podling shards models through SPMD only. Call "
            f"torch_xla.runtime.use_spmd() and wrap the model in {_REPLACEMENT}. "
            "With Transformers, set xla_fsdp_v2 in fsdp_config."
        )


def _refuse_consolidating(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: it joins the files of XlaFullyShardedDataParallel, which Podling does not have. "
        f"The state_dict of {_REPLACEMENT} is already whole: save it with xm.save, or in shards "
        "with torch_xla.experimental.distributed_checkpoint."
    )


def consolidate_sharded_model_checkpoints(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse_consolidating("consolidate_sharded_model_checkpoints")


def consolidate_sharded_state_dicts(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse_consolidating("consolidate_sharded_state_dicts")
