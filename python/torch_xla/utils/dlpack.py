"""Copies to and from other array libraries."""

from torch_xla._internal.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
