"""Activation checkpointing."""

from podling.compile.rematerialization import checkpoint

__all__ = ["checkpoint"]
