"""Datasets and tables, from a folder or a bucket. See docs/guide/data.md."""

from podling.data.catalog import write_index
from podling.data.folder import RemoteFolder
from podling.data.sharded import ShardedDataset
from podling.data.tables import read_table, read_text

__all__ = ["RemoteFolder", "ShardedDataset", "read_table", "read_text", "write_index"]
