"""Copies to and from other array libraries."""

from podling._dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
