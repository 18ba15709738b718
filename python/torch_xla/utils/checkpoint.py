"""Activation checkpointing."""

from podling._recomputing import checkpoint

__all__ = ["checkpoint"]
