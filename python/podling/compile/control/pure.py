"""A function that is traced once for each form of its arguments, and is one op from then on."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from podling.compile.control.body import Body, Spec, are_on_device, attach, begin_forward_pass
from podling.compile.replay.guards import PLAIN
from podling.compile.trees import Tree

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_FORMS = 64


class _Call:
    def __init__(self, body: Body) -> None:
        self._body = body
        gradients, cotangents = list(body.gradients.values()), list(body.cotangents.values())
        self._saved = [ref for ref in body.operands(gradients, True) if ref not in cotangents]
        self._backward = body.extract(cotangents + self._saved, gradients, True)
        self._residuals = [ref for ref in self._saved if ref >= 0]
        self._operands = body.operands(body.results + self._residuals)
        self._forward = body.extract(self._operands, body.results + self._residuals)

    def __call__(self, tensors: list[Tensor]) -> list[Tensor]:
        body = self._body
        if body.gradients:
            begin_forward_pass()
        values, dtypes = body.values(tensors), [it.dtype for it in body.specs]
        found = self._forward.run([values[ref] for ref in self._operands], dtypes, body.device)
        outputs = found[: len(dtypes)]
        if body.gradients:
            values |= zip(self._residuals, found[len(dtypes) :], strict=True)
            inputs = [tensors[i] for i in body.gradients]
            saved = [values[ref] for ref in self._saved]
            attach(outputs, body.cotangents, inputs, saved, self._backward.run)
        return outputs


def _trace(function: Callable[..., Any], arguments: Any) -> tuple[_Call, Tree] | None:
    tree, tensors = Tree.split(arguments)
    results, _ = Tree.split(None)

    def flat(*given: Tensor) -> list[Tensor]:
        nonlocal results
        args, kwargs = tree.fill(given)
        results, outputs = Tree.split(function(*args, **kwargs))
        return outputs

    body = Body(flat, [Spec.of(x) for x in tensors], tensors[0].device)
    # A tensor that it closes over would go stale.
    is_pure = not (body.changed or any(map(torch.is_tensor, body.constants.values())))
    return (_Call(body), results) if is_pure and results.is_plain() else None


def assume_pure(fn: Function) -> Function:
    """Promise that `fn` depends only on its arguments. Its Python then runs once for each of their
    shapes and plain values. One that uses other tensors, or takes objects, runs at every call."""
    calls: dict[Any, tuple[_Call, Tree] | None] = {}

    @functools.wraps(fn)
    def pure(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return fn(*args, **kwargs)
        leaves, spec = tree_flatten((args, kwargs))
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        is_plain = all(isinstance(x, (Tensor, *PLAIN)) for x in leaves)
        if not (tensors and is_plain and are_on_device(tensors)):
            return fn(*args, **kwargs)
        key = (
            spec,
            *(Spec.of(x) if isinstance(x, Tensor) else repr(x) for x in leaves),
            tensors[0].device,
            torch.is_autocast_enabled("xla") and torch.get_autocast_dtype("xla"),
            torch.backends.cuda.matmul.fp32_precision,
        )
        if key not in calls:
            if len(calls) == _MOST_FORMS:
                calls.clear()
            calls[key] = _trace(fn, (args, kwargs))
        if traced := calls[key]:
            return traced[1].fill(traced[0](tensors))
        return fn(*args, **kwargs)

    return cast(Function, pure)
