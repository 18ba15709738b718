"""Layers of one form as one loop: the first of them runs, with each one's weights in turn."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from podling import _engine
from podling.compile.control.body import are_on_device, begin_forward_pass
from podling.compile.control.errors import SCAN_EACH_RUN, CannotStack, CarryChanged
from podling.compile.control.scan import scan
from podling.compile.replay.guards import PLAIN
from podling.compile.trees import Tree

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_MISSING = object()


def _are_alike(a: Any, b: Any, depth: int = 3) -> bool:
    """Whether two layers' settings make them compute the same, as far as can be seen."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, PLAIN):
        return bool(a == b)
    if isinstance(a, Tensor | type):
        return False
    if depth == 0 or isinstance(a, nn.Module):
        return True
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_are_alike(a[key], b[key], depth - 1) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_alike, a, b, [depth - 1] * len(a)))

    def parts(it: Any) -> Any:
        if isinstance(it, functools.partial):
            return [it.func, *it.args, it.keywords]
        if isinstance(it, FunctionType):
            cells = [cell.cell_contents for cell in it.__closure__ or ()]
            return [id(it.__code__), *cells, *(it.__defaults__ or ())]
        return getattr(it, "__func__", None) or getattr(it, "__dict__", None)

    if parts(a) is None:
        return bool(np.all(a == b))
    return _are_alike(parts(a), parts(b), depth)


class _Layer:
    def __init__(self, layer: nn.Module) -> None:
        self.modules = dict(layer.named_modules())
        self.tensors: dict[str, Tensor] = {}
        # For each of those, its module, table and name there. Tied ones have several.
        self.places: dict[str, list[tuple[nn.Module, dict[str, Any], str]]] = {}
        names: dict[int, str] = {}
        for path, module in self.modules.items():
            for table in (module._parameters, module._buffers):
                for key, tensor in table.items():
                    if tensor is not None:
                        name = names.setdefault(id(tensor), f"{path}.{key}" if path else key)
                        self.tensors[name] = tensor
                        self.places.setdefault(name, []).append((module, table, key))

    def hold(self, tensors: dict[str, Tensor]) -> None:
        for name, places in self.places.items():
            for module, table, key in places:
                # A parametrization that is removed again, as by PEFT, makes a buffer of a row.
                if table is not module._buffers:
                    module._buffers.pop(key, None)
                table[key] = tensors[name]


def _check_tensors(first: _Layer, other: _Layer, index: int) -> None:
    if first.tensors.keys() != other.tensors.keys():
        missing = first.tensors.keys() - other.tensors.keys()
        extra = other.tensors.keys() - first.tensors.keys()
        raise CannotStack(
            f"Layer {index} has mismatched keys."
            + f" Missing keys: {sorted(missing)}." * bool(missing)
            + f" Extra keys: {sorted(extra)}." * bool(extra)
            + f" {SCAN_EACH_RUN}"
        )
    for name, a in first.tensors.items():
        b = other.tensors[name]
        for what, ours, theirs in (
            ("Shape", a.shape, b.shape),
            ("Dtype", a.dtype, b.dtype),
            ("Device", a.device, b.device),
        ):
            if ours != theirs:
                raise CannotStack(
                    f"{what} mismatch for '{name}' in layer {index}: expected {ours}, got {theirs}."
                )


def _cannot_stack(index: int, path: str, theirs: str, ours: str) -> str:
    return (
        f"Layer {index} cannot be stacked with layer 0: {repr(path) if path else 'it'} {theirs}, "
        f"but there {ours}. {SCAN_EACH_RUN}"
    )


def _compare_modules(
    first: _Layer, other: _Layer, index: int, differences: dict[str, dict[str, str]]
) -> None:
    """Adds the attributes that differ, each with the error for a layer that reads it."""
    for path in first.modules | other.modules:
        a, b = first.modules.get(path), other.modules.get(path)
        if a is None or type(a) is not type(b):
            kinds = (f"is {'missing' if it is None else 'a ' + type(it).__name__}" for it in (b, a))
            theirs, ours = kinds
            # Each parametrized module has a class of its own.
            if theirs != ours or not hasattr(a, "parametrizations"):
                raise CannotStack(_cannot_stack(index, path, theirs, f"it {ours}"))
        own, their = vars(a), vars(b)
        for hooks in _HOOKS:
            x, y = own[hooks], their[hooks]
            if (x or y) and not _are_alike([*x.values()], [*y.values()]):
                counted = f"has {len(y)} {hooks.replace('_', ' ').strip()}"
                raise CannotStack(_cannot_stack(index, path, counted, f"it has {len(x)} others"))
        for key in (own.keys() | their.keys()) - _OF_EVERY_MODULE:
            x, y = own.get(key, _MISSING), their.get(key, _MISSING)
            if x is not y and not _are_alike(x, y) and key not in differences.get(path, ()):
                if isinstance(x, Tensor):
                    shown = f"has a tensor `{key}` that is no buffer", "it has another"
                else:
                    values = ["unset" if it is _MISSING else f"{it!r:.60}" for it in (y, x)]
                    shown = f"has {key}={values[0]}", f"it is {values[1]}"
                differences.setdefault(path, {})[key] = _cannot_stack(index, path, *shown)


@functools.lru_cache(maxsize=256)
def _refusing(kind: type, errors: tuple[tuple[str, str], ...]) -> type:
    def refuse(message: str, *_: Any) -> None:
        raise CannotStack(message)

    guards = {key: property(functools.partial(refuse, message)) for key, message in errors}
    return type(kind.__name__, (kind,), guards | {"__module__": kind.__module__})


@contextlib.contextmanager
def _as_template(first: _Layer, differences: dict[str, dict[str, str]]) -> Iterator[None]:
    """An attribute may differ, as a layer's index does, so long as nothing reads it."""
    kinds: dict[str, type] = {path: type(first.modules[path]) for path in differences}
    try:
        for path, errors in differences.items():
            first.modules[path].__class__ = _refusing(kinds[path], tuple(errors.items()))
        yield
    finally:
        first.hold(first.tensors)
        for path, kind in kinds.items():
            first.modules[path].__class__ = kind


def _shard_like_rows(stack: Tensor, rows: _engine.Sharding | None) -> Tensor:
    if rows:
        mesh = rows.mesh_shape, rows.partitions, rows.axis_names
        _engine.mark_sharding(stack, _engine.sharding(*mesh, [[], *rows.axes]))
    return stack


class _Stack(torch.autograd.Function):
    """Stacks each `count` tensors. It keeps their sharding, and its gradients are no views."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: Tensor) -> Any:
        columns = [tensors[i : i + count] for i in range(0, len(tensors), count)]
        ctx.count, ctx.shardings = count, [_engine.sharding_of(it[0]) for it in columns]
        stacks = torch.ops.podling.stack_each(tensors, count) if tensors else ()
        stacks = tuple(map(_shard_like_rows, stacks, ctx.shardings))
        pairs = zip(stacks, columns, strict=True)
        ctx.mark_non_differentiable(*(x for x, it in pairs if not any(t.requires_grad for t in it)))
        ctx.set_materialize_grads(False)
        return stacks

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        pairs = zip(gradients, ctx.shardings, strict=True)
        stacks = [_shard_like_rows(x.clone(), rows) for x, rows in pairs if x is not None]
        rows = iter(torch.ops.podling.unstack(stacks, list(range(ctx.count))) if stacks else ())
        return None, *(x if x is None else next(rows) for x in gradients for _ in range(ctx.count))


def _call(layer: nn.Module, carry: Any) -> Any:
    return layer(*carry) if isinstance(carry, tuple) else layer(carry)


def scan_layers(
    layers: Sequence[nn.Module],
    carry: Any,
    recompute: bool = False,
    call: Callable[[nn.Module, Any], Any] = _call,
) -> Any:
    """`carry = call(layer, carry)` for each layer. With `recompute`, the backward pass keeps only
    each layer's input."""
    for index, layer in enumerate(layers):
        if not isinstance(layer, nn.Module):
            raise TypeError(f"Layer {index} is a {type(layer).__name__}, but must be a Module.")
    if not layers:
        return carry
    first, *others = parts = [_Layer(layer) for layer in layers]
    differences: dict[str, dict[str, str]] = {}
    for index, other in enumerate(others, 1):
        _check_tensors(first, other, index)
        _compare_modules(first, other, index, differences)
    if not others or not are_on_device([*first.tensors.values(), *Tree.split(carry)[1]]):
        return functools.reduce(lambda now, layer: call(layer, now), layers, carry)

    columns = {name: [it.tensors[name] for it in parts] for name in first.tensors}
    # What all layers share stays as it is, and the loop closes over it.
    columns = {name: it for name, it in columns.items() if any(x is not it[0] for x in it)}
    tensors, trains = [x for it in columns.values() for x in it], torch.is_grad_enabled()
    if trains and any(x.requires_grad for x in tensors):
        begin_forward_pass()
    with torch.inference_mode(False), torch.set_grad_enabled(trains):  # so that writes are counted
        stacks = dict(zip(columns, _Stack.apply(len(layers), *tensors), strict=True))
    versions = {name: x._version for name, x in stacks.items()}

    def step(carry: Any, tensors: dict[str, Tensor]) -> tuple[Any, None]:
        # They stay for the body's backward pass, in which a checkpoint calls the layer again.
        first.hold(first.tensors | tensors)
        result = call(layers[0], carry)
        for name, tensor in tensors.items():  # as after `self.count = self.count + 1`
            module, table, key = first.places[name][0]
            now: Any = table[key] if key in table else module._buffers[key]
            if now is not tensor and not tensor.requires_grad:
                tensor.copy_(now.detach())
        return result, None

    try:
        with _as_template(first, differences):
            carry, _ = scan("scan_layers", step, carry, stacks, len(layers), recompute, False)
    except CarryChanged as error:
        if not error.only_dtypes:
            raise
        # Under autocast the first layer may narrow its input, so it stands before the loop.
        return scan_layers(layers[1:], call(layers[0], carry), recompute, call)
    for name, version in versions.items():
        if stacks[name]._version != version:  # as BatchNorm's statistics are
            for tensor, row in zip(columns[name], stacks[name], strict=True):
                tensor.data.copy_(row)
    return carry
