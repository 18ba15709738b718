"""A loop over the first dimension of tensors, whose body is compiled once."""

from collections.abc import Callable
from typing import Any

import torch
from functorch.compile import default_partition, min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves

from podling.compile.control import scan as loops


def recomputes(partition_fn: Callable[..., Any]) -> bool:
    """There is no FX graph to hand to one of the user's own, and those are there to save memory."""
    return partition_fn not in (default_partition, min_cut_rematerialization_partition)


def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    partition_fn: Callable[..., Any] = default_partition,
    is_fn_pure: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` for each row of `xs`. Return the last carry, and the `y`s
    stacked. All of them may be tuples, lists and dicts of tensors."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(scan)(fn, init, xs, partition_fn)  # type: ignore[no-any-return]
    if not callable(fn):
        raise ValueError(f"scan: `fn` must be callable, but is a {type(fn).__name__}.")
    leaves = [it for it in tree_leaves(xs) if it is not None]
    if not leaves:
        raise ValueError("scan: `xs` is an empty PyTree, so the number of rounds is unknown.")
    if not all(isinstance(it, torch.Tensor) and it.dim() for it in leaves):
        raise TypeError("scan: `xs` must consist of tensors with at least one dimension.")
    if len(lengths := sorted({len(it) for it in leaves})) > 1:
        raise ValueError(
            f"scan: the tensors of `xs` must have the same leading dimension, but have {lengths}."
        )
    return loops.scan("scan", fn, init, xs, lengths[0], recomputes(partition_fn))
