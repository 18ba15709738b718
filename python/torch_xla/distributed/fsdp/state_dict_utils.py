"""Names of torch_xla's first FSDP wrapper, which raise. Frameworks import them for the second."""

from typing import Any, NoReturn

REPLACEMENT = "torch_xla.experimental.spmd_fully_sharded_data_parallel.SpmdFullyShardedDataParallel"


def _refuse_consolidating(op: str) -> NoReturn:
    raise NotImplementedError(
        f"{op}: it joins the files of XlaFullyShardedDataParallel, which Podling does not have. "
        f"The state_dict of {REPLACEMENT} is already whole: save it with xm.save, or in shards "
        "with torch_xla.experimental.distributed_checkpoint."
    )


def consolidate_sharded_model_checkpoints(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse_consolidating("consolidate_sharded_model_checkpoints")


def consolidate_sharded_state_dicts(*args: Any, **kwargs: Any) -> NoReturn:
    _refuse_consolidating("consolidate_sharded_state_dicts")
