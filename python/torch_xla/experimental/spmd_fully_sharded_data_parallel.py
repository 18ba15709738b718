"""FSDP through SPMD, also known as FSDPv2."""

from podling._fsdp import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
