"""FX passes that rewrite a program with symbolic sizes, in place, into an equivalent one of fewer
kinds of ops. Each leaves alone what it cannot express. Podling's export needs none of them."""

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from podling.export import padding
from torch_xla.experimental import xla_dynamic_reshape_ops as xla_dynamic_reshape_ops

aten = torch.ops.aten


def _is_symbolic(node: Node) -> bool:
    return not all(isinstance(it, int) for it in getattr(node.meta.get("val"), "shape", ()))


def _calls(gm: GraphModule, *ops: Any) -> Iterator[Any]:
    """Not those on sizes that depend on the data."""
    yield from [it for it in gm.graph.nodes if it.target in ops and not padding.concerns(it)]
    gm.recompile()


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
    new.name = old.name  # by which a program's signature knows its results


def _decompose(node: Node, function: Callable[..., Any]) -> None:
    """Puts the ops of `function` in the place of `node`, whose arguments it takes."""
    graph, inputs = node.graph, node.all_input_nodes

    def run(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        return function(*args, **kwargs)

    values = [it.meta["val"] for it in inputs]
    mode: Any = detect_fake_mode(values)
    with mode, torch.no_grad():
        traced = make_fx(run)(*values).graph
    traced.eliminate_dead_code()
    for it in traced.nodes:
        it.meta = node.meta | it.meta
    placeholders = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        result: Any = graph.graph_copy(traced, placeholders)
    if isinstance(result, Node):
        return _replace(node, result)
    for user in list(node.users):
        _replace(user, result[user.args[1]])
    graph.erase_node(node)


def _decompose_symbolic(gm: GraphModule, op: Any, function: Callable[..., Any]) -> None:
    for node in _calls(gm, op):
        inputs = node.all_input_nodes
        if any(map(_is_symbolic, inputs)) and all(torch.is_tensor(it.meta["val"]) for it in inputs):
            _decompose(node, function)


def decompose_dynamic_shape_select(gm: GraphModule) -> None:
    def select(x: Tensor, dim: int, index: int) -> Tensor:
        sizes = list(x.shape)
        del sizes[dim]
        return aten.slice(x, dim, index, index + 1 or None).view(sizes)

    _decompose_symbolic(gm, aten.select.int, select)


def decompose_split_with_sizes(gm: GraphModule) -> None:
    def split(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
        return [aten.slice(x, dim, sum(sizes[:i]), sum(sizes[: i + 1])) for i in range(len(sizes))]

    _decompose_symbolic(gm, aten.split_with_sizes.default, split)


def dynamic_unsqueeze_to_view(gm: GraphModule) -> None:
    def unsqueeze(x: Tensor, dim: int) -> Tensor:
        dim %= x.dim() + 1
        return x.view(*x.shape[:dim], 1, *x.shape[dim:])

    _decompose_symbolic(gm, aten.unsqueeze.default, unsqueeze)


def flatten_embedding_indices_tensor(gm: GraphModule) -> None:
    def embedding(weight: Tensor, indices: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        rows = aten.embedding(weight, indices.flatten(), *args, **kwargs)
        return rows.view(*indices.shape, weight.shape[1])

    _decompose_symbolic(gm, aten.embedding.default, embedding)


def remove_no_op_slice(gm: GraphModule) -> None:
    for node in _calls(gm, aten.slice.Tensor):
        given = dict(zip(("start", "end", "step"), node.args[2:], strict=False)) | node.kwargs
        is_whole = not given.get("start") and given.get("end") in (None, sys.maxsize)
        if is_whole and given.get("step", 1) == 1 and all(it.op != "output" for it in node.users):
            node.replace_all_uses_with(node.args[0])
            gm.graph.erase_node(node)


def _standardize(x: Tensor, count: int, eps: float) -> Tensor:
    """Along its last `count` dimensions, and in at least float32."""
    x, dims = x.to(torch.promote_types(x.dtype, torch.float32)), list(range(-count, 0))
    variance = x.var(dims, correction=0, keepdim=True)
    return (x - x.mean(dims, keepdim=True)) * (variance + eps).rsqrt()


def native_layer_norm_impl(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
) -> Tensor:
    x = _standardize(input, len(normalized_shape), eps)
    x = x if weight is None else x * weight
    return (x if bias is None else x + bias).to(input.dtype)


def native_group_norm_impl(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    N: int,
    C: int,
    HxW: int,
    group: int,
    eps: float,
) -> Tensor:
    x = _standardize(input.reshape(N, group, C // group, HxW), 2, eps).reshape(N, C, HxW)
    x = x if weight is None else x * weight.view(C, 1)
    return (x if bias is None else x + bias.view(C, 1)).reshape(input.shape).to(input.dtype)


def _decompose_norm(gm: GraphModule, op: Any, function: Callable[..., Tensor]) -> None:
    for node in _calls(gm, op):
        for user in [it for it in node.users if not it.users]:
            gm.graph.erase_node(user)
        if all(user.args[1] == 0 for user in node.users):  # and so not the statistics
            _decompose(node, lambda *args: [function(*args)])


def decompose_dynamic_native_layer_norm(gm: GraphModule) -> None:
    _decompose_norm(gm, aten.native_layer_norm.default, native_layer_norm_impl)


def decompose_dynamic_native_group_norm(gm: GraphModule) -> None:
    _decompose_norm(gm, aten.native_group_norm.default, native_group_norm_impl)


def _source(sizes: Sequence[Any]) -> tuple[Node, int, int, int] | None:
    """If one size is symbolic, and a multiple of a tensor's: that tensor, its dimension, the place
    among `sizes`, and the factor."""
    places = [i for i, it in enumerate(sizes) if isinstance(it, Node)]
    if len(places) != 1:
        return None
    size, factor = sizes[places[0]], 1
    while size.target is operator.mul and any(isinstance(it, int) for it in size.args):
        size, number = sorted(size.args, key=lambda it: isinstance(it, int))
        factor *= number
    if size.target is not aten.sym_size.int:
        return None
    return size.args[0], size.args[1], places[0], factor


def replace_dynamic_expand_with_xla_op(gm: GraphModule) -> None:
    for node in _calls(gm, aten.expand.default):
        if (source := _source(node.args[1])) and source[3] == 1 and not node.kwargs:
            node.target, node.args = torch.ops.xla.dynamic_expand.default, (*node.args, *source[:3])


def replace_dynamic_view_with_xla_op(gm: GraphModule) -> None:
    for node in _calls(gm, aten.view.default, aten.reshape.default, aten._unsafe_view.default):
        if source := _source(node.args[1]):
            node.target, node.args = torch.ops.xla.dynamic_view.default, (*node.args, *source)


def exported_program_has_symbolic_input_shape(ep: ExportedProgram) -> bool:
    return any(map(_is_symbolic, ep.graph.find_nodes(op="placeholder")))


def process_exported_program_with_symbolic_input(ep: ExportedProgram) -> None:
    """All of the passes. The last takes up the views that the others write."""
    for rewrite in (
        remove_no_op_slice,
        decompose_dynamic_native_layer_norm,
        decompose_dynamic_native_group_norm,
        decompose_split_with_sizes,
        decompose_dynamic_shape_select,
        flatten_embedding_indices_tensor,
        dynamic_unsqueeze_to_view,
        replace_dynamic_expand_with_xla_op,
        replace_dynamic_view_with_xla_op,
    ):
        rewrite(ep.graph_module)
