"""Policies for `auto_wrap_policy`, to be bound with functools.partial."""

from podling.spmd.fsdp import size_based_auto_wrap_policy, transformer_auto_wrap_policy

__all__ = ["size_based_auto_wrap_policy", "transformer_auto_wrap_policy"]
