"""FSDP through SPMD, also known as FSDPv2."""

from podling.spmd.fsdp import SpmdFullyShardedDataParallel

__all__ = ["SpmdFullyShardedDataParallel"]
