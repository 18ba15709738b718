"""Calls of a user's JAX functions and Pallas kernels, recorded as part of the step."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.autograd.function import once_differentiable

from podling.compile.jax import importing
from podling.job import stacks
from podling.runtime.devices import require_xla

if TYPE_CHECKING:
    from podling.compile.jax.tracing import Signature, Traced

Results = Sequence[tuple[Sequence[int], torch.dtype]]


class _Call(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, traced: "Traced", *tensors: torch.Tensor) -> Any:
        found = torch.ops.podling.call(tensors, traced.forward)
        count = traced.tree.num_leaves
        ctx.traced = traced
        ctx.save_for_backward(*found[count:])
        return tuple(found[:count])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: torch.Tensor) -> Any:
        traced = ctx.traced
        operands = [*ctx.saved_tensors, *(incoming[i] for i in traced.inexact)]
        found = torch.ops.podling.call(operands, traced.backward)
        gradients = dict(zip(traced.wanted, found, strict=True))
        return None, *map(gradients.get, range(len(ctx.needs_input_grad) - 1))


def _without_operands(function: Callable[..., Any], _: Any, /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def call(
    op: str, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(call)(op, function, args, kwargs)
    importing.require(op)
    from podling.compile.jax import tracing

    signature, tensors = tracing.signature_of(op, function, args, kwargs)
    if not tensors:  # PyTorch finds the device by an op's operands
        return call(op, _without_operands, (function, torch.zeros((), device="xla"), *args), kwargs)
    traced = tracing.trace(signature)
    if traced.wanted:
        return traced.tree.unflatten(_Call.apply(traced, *tensors))
    return traced.tree.unflatten(torch.ops.podling.call(tensors, traced.forward))


def call_jax(
    jax_func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    name: str | None = None,
    override_hash: Any = None,
) -> Any:
    """Run a pure JAX function inside the step. Tensors in its arguments, however nested, reach it
    as arrays. All other values are static. Autograd follows the call."""
    if isinstance(args, torch.Tensor):
        raise TypeError("call_jax: expected a tuple of arguments, but got a tensor. Write (x,).")
    return call(name or "call_jax", jax_func, args, kwargs or {})


def _check_results(op: str, found: Sequence[torch.Tensor], declared: Results) -> None:
    actual = [(list(it.shape), it.dtype) for it in found]
    expected = [(list(shape), dtype) for shape, dtype in declared]
    if actual != expected:
        raise ValueError(f"{op}: the kernel gives {actual}, but {expected} was declared.")


def make_kernel_from_pallas(
    kernel: Callable[..., Any], output_shape_dtype_fn: Callable[..., Results]
) -> Callable[..., Any]:
    """`kernel` for tensors. `output_shape_dtype_fn` gets its positional arguments, and returns a
    list with the shape and dtype of each result."""
    op = "make_kernel_from_pallas"

    def run(
        *args: Any, static_argnums: Any = None, static_argnames: Any = None, **kwargs: Any
    ) -> Any:
        found = torch.utils._pytree.tree_leaves(call(op, kernel, args, kwargs))
        _check_results(op, found, output_shape_dtype_fn(*args))
        return found[0] if len(found) == 1 else tuple(found)

    return run


_payloads: dict[str, int] = {}


@functools.lru_cache(maxsize=1024)
def _payload(signature: "Signature") -> str:
    from podling.compile.jax import tracing

    function = tracing.first_kernel(signature)
    _payloads.setdefault(function.name, function.define(stacks.line()))
    return function.name


def trace_pallas(
    kernel: Callable[..., Any],
    *args: Any,
    static_argnums: Any = None,
    static_argnames: Any = None,
    use_cache: bool = False,
    **kwargs: Any,
) -> tuple[str, list[torch.Tensor]]:
    """A payload that names the function's first `pallas_call`, and the tensors among `args`."""
    importing.require("trace_pallas")
    from podling.compile.jax import tracing

    signature, _ = tracing.signature_of("trace_pallas", kernel, args, kwargs)
    payload = _payload(signature) if use_cache else _payload.__wrapped__(signature)
    return payload, [it for it in args if isinstance(it, torch.Tensor)]


def call_payload(
    inputs: Sequence[torch.Tensor],
    payload: str,
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[torch.dtype],
) -> list[torch.Tensor]:
    """`inputs` are the operands of the `pallas_call` itself."""
    op = "_xla_tpu_custom_call"
    require_xla(op, *inputs)
    if payload not in _payloads:
        raise ValueError(f"{op}: the payload must come from trace_pallas, in this process.")
    found = torch.ops.podling.call([it.detach() for it in inputs], _payloads[payload])
    _check_results(op, found, list(zip(output_shapes, output_dtypes, strict=True)))
    return found
