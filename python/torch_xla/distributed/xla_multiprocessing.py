"""Usually imported as `xmp`."""

from podling.distributed.spawn import MpModelWrapper, MpSerialExecutor, spawn
from podling.runtime import ranks
from podling.runtime.devices import device_attributes
from podling.spmd import placement

__all__ = ["MpModelWrapper", "MpSerialExecutor", "create_optimized_replica_groups", "spawn"]


def create_optimized_replica_groups() -> list[list[int]] | None:
    """One group of all replicas, on a path from chip to neighbouring chip. None if their own
    order is that, or they have no coordinates."""
    if not ranks.replicated():
        return None
    path = placement.arrange(dict(enumerate(device_attributes())), [ranks.world_size()])
    return None if path == sorted(path) else [path]
