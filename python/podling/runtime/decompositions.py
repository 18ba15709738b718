"""Offers PyTorch's decompositions to the engine, for ops that have no lowering."""

import functools
import threading

import torch
from torch._decomp import decomposition_table

_library = torch.library.Library("podling", "FRAGMENT")
_lock = threading.Lock()


@functools.cache
def _define(op_name: str) -> str | None:
    name, _, overload = op_name.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    if op not in decomposition_table:
        return None
    # As an op of its own, so that the dispatcher converts the arguments and takes the GIL.
    alias = f"decomposed_{name}_{overload}"
    schema = str(op._schema)
    _library.define(alias + schema[schema.index("(") :])
    _library.impl(alias, decomposition_table[op], "CompositeExplicitAutograd")
    return f"podling::{alias}"


def find_decomposition(op_name: str) -> str | None:
    """The name of an op that decomposes `op_name` ("add.Tensor"), if PyTorch has one."""
    with _lock:
        return _define(op_name)
