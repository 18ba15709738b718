"""Datasets that stream from a folder or bucket through a bounded cache. See docs/guide/data.md."""

from podling.data.catalog import write_index
from podling.data.folder import RemoteFolder
from podling.data.sharded import ShardedDataset

__all__ = ["RemoteFolder", "ShardedDataset", "write_index"]
