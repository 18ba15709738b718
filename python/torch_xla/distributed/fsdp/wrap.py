"""Policies for `auto_wrap_policy`, to be bound with functools.partial."""

from collections.abc import Callable
from typing import Any

from torch import nn

from podling.spmd.fsdp import size_based_auto_wrap_policy, transformer_auto_wrap_policy

__all__ = [
    "always_wrap_policy",
    "lambda_auto_wrap_policy",
    "size_based_auto_wrap_policy",
    "transformer_auto_wrap_policy",
]


def always_wrap_policy(*args: Any, **kwargs: Any) -> bool:
    return True


def lambda_auto_wrap_policy(
    module: nn.Module, recurse: bool, unwrapped_params: int, lambda_fn: Callable[[nn.Module], bool]
) -> bool:
    return recurse or lambda_fn(module)
