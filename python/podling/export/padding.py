"""Rows that a mask selects. A program's shapes are fixed, so it has room for every row, and a count
of those that are real. PyTorch names that size with an unbacked symbol."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten

# Each row of their results comes from one row of their operands, if they keep the size and their
# `dim` is another. So it does for every pointwise op.
_ROW_WISE = {
    *(aten.alias, aten.clone, aten.copy, aten._to_copy, aten.full_like, aten.cat),
    *(aten.permute, aten.select, aten.slice, aten.split_with_sizes, aten.squeeze, aten.unsqueeze),
    *(aten.embedding, aten.index, aten.index_select, aten.mm, aten.addmm, aten.native_layer_norm),
    *(aten._softmax, aten._log_softmax, aten.cumsum, aten.var),
    *(aten.max, aten.min, aten.argmax, aten.argmin),
}
_REDUCTIONS = {aten.sum, aten.mean, aten.prod, aten.any, aten.amax, aten.amin}
_OF_ALL: dict[Any, Any] = {aten.max.default: aten.amax.default, aten.min.default: aten.amin.default}


class Rows(NamedTuple):
    real: torch.Tensor  # how many
    room: int


def _unknown_sizes(value: Any) -> list[tuple[int, Any]]:
    shape: Any = value.shape if isinstance(value, torch.Tensor) else ()
    sizes = [(i, it.node.expr) for i, it in enumerate(shape) if isinstance(it, torch.SymInt)]
    return [(dim, size) for dim, size in sizes if free_unbacked_symbols(size)]


def _values(*nodes: Node) -> list[Any]:
    return tree_leaves([it.meta.get("val") for it in nodes])


def concerns(node: Node) -> bool:
    return any(map(_unknown_sizes, _values(node, *node.all_input_nodes)))


def _require(holds: bool) -> None:
    if not holds:
        raise NotImplementedError(
            "it works on a size that depends on the data, and a program's shapes are fixed. "
            "Use torch.where, or torch.nonzero_static"
        )


def _neutral(op: Any, dtype: torch.dtype) -> float:
    if op not in (aten.amax, aten.amin):
        return op is aten.prod
    if dtype == torch.bool:
        return op is aten.amin
    if dtype.is_floating_point:
        return math.inf if op is aten.amin else -math.inf
    return torch.iinfo(dtype).max if op is aten.amin else torch.iinfo(dtype).min


class Padding:
    def __init__(self) -> None:
        self._rows: dict[Any, Rows] = {}

    def find(self, value: Any) -> tuple[int, Rows] | None:
        """The padded dimension of a node's value."""
        if not (unknown := _unknown_sizes(value)):
            return None
        _require(len(unknown) == 1 and unknown[0][1] in self._rows)
        return unknown[0][0], self._rows[unknown[0][1]]

    def run(self, node: Node, args: Any, kwargs: Any, call: Callable[..., Any]) -> Any:
        """`call(*args, **kwargs)` runs the node's op as if nothing were padded."""
        target: Any = _OF_ALL.get(node.target, node.target)
        op = getattr(target, "overloadpacket", None)
        _require(op is not None)
        if op in (aten.nonzero, aten.masked_select) or self._has_mask(node):
            return self._select(node, op, *args)
        first: Any = node.args[0].meta["val"] if isinstance(node.args[0], Node) else None
        padded = self.find(first)
        if op is aten.sym_size and padded:
            return padded[1].real if args[1] % first.dim() == padded[0] else call(*args)
        if op in (aten.view, aten.expand) and padded:
            return self._resize(node, op, args[0], args[1], *padded)

        names = (it.name for it in target._schema.arguments)
        dims = (dict(zip(names, args, strict=False)) | kwargs).get("dim")
        listed = [it for it in tree_leaves(dims) if it is not None]
        is_along = padded and padded[0] in [it % first.dim() for it in listed]
        if op in _REDUCTIONS and padded and (is_along or not listed):
            return self._reduce(target, args, kwargs, listed, *padded)
        _require(op in _ROW_WISE or op in _REDUCTIONS or torch.Tag.pointwise in target.tags)
        _require(all(map(self.find, _values(node))))
        _require(not is_along or op in (aten.slice, aten.squeeze, aten.unsqueeze))
        # Indices could count from the end, and a slice's bounds too.
        _require(not padded or op is not aten.index or args[1][padded[0] :][:1] in ([], [None]))
        _require(not is_along or op is not aten.slice or not any(map(torch.is_tensor, args[1:])))
        for value in _values(*node.all_input_nodes):
            self.find(value)
        return call(*args, **kwargs)

    @staticmethod
    def _has_mask(node: Node) -> bool:
        indices = _values(*node.all_input_nodes[1:]) if node.target is aten.index.Tensor else []
        return any(it.dtype == torch.bool for it in indices)

    def _select(self, node: Node, op: Any, x: torch.Tensor, indices: Any = None) -> torch.Tensor:
        _require(not any(map(_unknown_sizes, _values(*node.all_input_nodes))))
        mask = x
        if op is aten.masked_select:
            x, mask = torch.broadcast_tensors(x, indices)
            indices = [mask]
        elif op is aten.index:
            *whole, mask = indices
            _require(all(it is None for it in whole))
        ((_, size),) = _unknown_sizes(node.meta["val"])
        rows = self._rows.setdefault(size, Rows(mask.ne(0).sum(), mask.numel()))
        found = torch.nonzero_static(mask, size=rows.room, fill_value=0)
        if op is aten.nonzero:
            return found
        if mask.dim() == 0:
            return x.unsqueeze(len(indices) - 1)
        return aten.index(x, [*indices[:-1], *found.unbind(1)])

    def _resize(self, node: Node, op: Any, x: Any, shape: Any, dim: int, rows: Rows) -> Any:
        new_dim, new_rows = self.find(node.meta["val"]) or (0, None)
        _require(new_rows is rows)
        shape = [rows.room if i == new_dim else it for i, it in enumerate(shape)]
        if op is aten.expand:
            return x.expand(shape)
        result = x.reshape(shape)
        _require(math.prod(x.shape[:dim]) == math.prod(result.shape[:new_dim]))
        return result

    @staticmethod
    def _reduce(target: Any, args: Any, kwargs: Any, dims: list[int], dim: int, rows: Rows) -> Any:
        x, op = args[0], target.overloadpacket
        is_real = torch.arange(rows.room, device=x.device) < rows.real
        is_real = is_real.view(-1, *[1] * (x.dim() - dim - 1))
        x = x.masked_fill(~is_real, _neutral(op, x.dtype))
        if op is not aten.mean:
            return target(x, *args[1:], **kwargs)
        # A narrow dtype could hold neither the sum nor the count.
        dtype = kwargs.get("dtype") or x.dtype
        total = aten.sum(x, *args[1:], dtype=torch.promote_types(dtype, torch.float32))
        others = [it for it in dims or range(x.dim()) if it % x.dim() != dim]
        return (total / (rows.real * math.prod(x.shape[it] for it in others))).to(dtype)
