"""Runs a functional FX graph on xla tensors that have no values."""

import functools
import json
import math
import operator
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from podling.compile.control.cond import cond
from podling.export import locations, padding

aten = torch.ops.aten

# Each mark of a composite becomes a custom call of this name, with its arguments as JSON.
MARK = "xla.mark_tensor.default"

# A number that depends on the data is a 0-d tensor here, on which Python's operators work.
_OF_NUMBERS: dict[Any, Callable[..., torch.Tensor]] = {
    torch.sym_float: torch.Tensor.float,
    torch.sym_not: torch.logical_not,
    math.floor: lambda x: x.floor().long(),
    math.ceil: lambda x: x.ceil().long(),
    math.trunc: torch.Tensor.long,
    aten.select.int: lambda x, dim, index: aten.index(x, [None] * (dim % x.dim()) + [index]),
    aten.scalar_tensor.default: lambda number, **_: number,
    aten.full.default: lambda size, number, **_: number.expand(size),
    aten.full_like.default: lambda x, number, **_: number.expand(x.shape),
}
_PLACEMENT = {"device": torch.device("xla"), "pin_memory": False}
_REASONS = {
    "its decomposition reads a value": (
        "it needs a tensor's value on the host, for a size or a decision. Use torch.where or "
        "torch.cond, and fixed sizes"
    ),
    "it is a custom op with no xla kernel": (
        "it is a custom op that no PyTorch ops define. To keep it as a custom call, add its "
        "namespace to custom_ops_allowed_in_graph"
    ),
}


class ExportError(RuntimeError):
    """The model cannot be exported."""


def _explain(node: Node, error: Exception) -> ExportError:
    reason = str(error).strip().partition("\n")[0].rstrip(".")
    reason = next((new for old, new in _REASONS.items() if old in reason), reason)
    op: Any = node.target
    name = op if hasattr(op, "namespace") else op.__name__
    path = [it for it, _ in node.meta.get("nn_module_stack", {}).values()][-1:]
    place = f" in the module {path[0]!r}" if any(path) else ""
    trace = f"\nThe model calls it here:\n{node.stack_trace}" if node.stack_trace else ""
    return ExportError(f"Cannot export {name}{place}: {reason}.{trace}")


def _custom_call(op: Any, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip((it.name for it in op._schema.arguments), args, strict=False)) | kwargs
    tensors = [it for it in tree_leaves(named) if torch.is_tensor(it)]
    others = {k: v for k, v in named.items() if not any(map(torch.is_tensor, tree_leaves(v)))}
    empty = functools.partial(tree_map_only, torch.Tensor)
    shapes, spec = tree_flatten(op(**empty(lambda it: torch.empty_like(it, device="meta"), named)))
    like = empty(lambda it: torch.empty_like(it, device="xla"), shapes)
    config = json.dumps(others, default=str) if others else ""
    return spec.unflatten(torch.ops.podling.custom_call(tensors, str(op), config, like))


def _with_tensors(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls an overload that takes tensors where `op` would read them as numbers."""

    def kinds(overload: Any) -> dict[str, bool]:
        return {it.name: "Tensor" in str(it.type) for it in overload._schema.arguments}

    if not hasattr(op, "overloadpacket"):
        return op(*args, **kwargs)
    own = kinds(op)
    named = dict(zip(own, args, strict=False)) | kwargs
    numbers = [name for name, it in named.items() if torch.is_tensor(it) and not own[name]]
    for overload in op.overloadpacket.overloads() if numbers else ():
        other = kinds(candidate := getattr(op.overloadpacket, overload))
        if list(other) == list(own) and all(other[it] for it in numbers):
            for name, value in named.items():
                if other[name] and isinstance(value, int | float):
                    named[name] = torch.tensor(value, device="xla")
            return candidate(*[named.pop(it) for it in list(own)[: len(args)]], **named)
    return op(*args, **kwargs)


def _require_same_layout(x: Any, traced: Any) -> None:
    pairs = [it[1:] for it in zip(x.shape, x.stride(), traced.stride(), strict=True) if it[0] > 1]
    pairs.append((x.storage_offset(), traced.storage_offset()))
    if any(isinstance(theirs, int) and ours != theirs for ours, theirs in pairs):
        raise NotImplementedError(
            "it depends on where its operand lay in memory. Export with contiguous tensors"
        )


def _live_nodes(graph: torch.fx.Graph) -> set[Node]:
    """Those that the results need. Assertions are among the others."""
    live: set[Node] = set()
    for node in reversed(graph.nodes):
        if node.op in ("output", "placeholder") or not live.isdisjoint(node.users):
            live.add(node)
    return live


class Interpreter(torch.fx.Interpreter):
    def __init__(
        self, module: GraphModule, custom: Collection[str], locate: Callable[[Node], None] | None
    ) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self.padding = padding.Padding()
        self._custom, self._locate, self._live = custom, locate, _live_nodes(module.graph)

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        found = super().get_attr(target, args, kwargs)
        if isinstance(found, GraphModule):
            return lambda *given: Interpreter(found, self._custom, None).run(*given)
        return found.to("xla") if isinstance(found, torch.Tensor) else found

    def run_node(self, n: Node) -> Any:
        if n not in self._live:
            return None
        if n.op != "call_function" or n.target is operator.getitem:
            return super().run_node(n)
        if self._locate:
            self._locate(n)
        given = self.fetch_args_kwargs_from_env(n)
        args, kwargs = tree_map_only(torch.device, lambda _: torch.device("xla"), given)
        if locations.is_mark(n):
            return args[0].clone()  # a view has no op until it is read
        call = functools.partial(self._call, n)
        try:
            if padding.concerns(n):
                return self.padding.run(n, args, kwargs, call)
            return call(*args, **kwargs)
        except ExportError:
            raise
        except Exception as error:
            raise _explain(n, error) from error

    def _call(self, node: Node, /, *args: Any, **kwargs: Any) -> Any:
        op: Any = node.target
        if getattr(op, "namespace", None) == "aten":
            keywords = {it.name for it in op._schema.arguments if it.kwarg_only}
            kwargs |= {name: it for name, it in _PLACEMENT.items() if name in keywords}
        if op in (aten._local_scalar_dense.default, aten.item.default):
            x = args[0].reshape(())
            wide = torch.float32 if x.is_floating_point() else torch.int64
            return x if x.dtype == torch.bool else x.to(torch.promote_types(x.dtype, wide))
        if op is torch.ops.higher_order.cond:
            return self._choose(*args)
        if getattr(op, "namespace", None) in self._custom or str(op) == MARK:
            return _custom_call(op, *args, **kwargs)
        if op is aten.as_strided.default:
            _require_same_layout(args[0], node.all_input_nodes[0].meta["val"])
        if op in (aten.view.default, aten._unsafe_view.default):
            op = aten.reshape.default  # tracing chose a view by the CPU's strides
        if not any(self._is_number(it) for it in node.all_input_nodes):
            return op(*args, **kwargs)
        result = _OF_NUMBERS.get(op, functools.partial(_with_tensors, op))(*args, **kwargs)
        traced = node.meta["val"]
        return result.to(traced.dtype) if isinstance(traced, torch.Tensor) else result

    def _is_number(self, node: Node) -> bool:
        return torch.is_tensor(self.env[node]) and not torch.is_tensor(node.meta.get("val"))

    @staticmethod
    def _choose(condition: Any, if_true: Any, if_false: Any, operands: Any) -> Any:
        if not torch.is_tensor(condition):
            return (if_true if condition else if_false)(*operands)

        def run(branch: Any) -> Any:
            as_tensor = functools.partial(torch.tensor, device="xla")
            return tree_map_only((bool, int, float), as_tensor, branch(*operands))

        return cond(condition, lambda: run(if_true), lambda: run(if_false))
