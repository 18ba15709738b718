from podling.distributed.fsdp import XlaFullyShardedDataParallel

__all__ = ["XlaFullyShardedDataParallel"]
