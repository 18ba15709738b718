"""A loop over the rows of tensors. Its backward pass is a second loop, in the other direction."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from podling.compile.control.body import Body, Function, Spec, are_on_device, attach, trace_loop
from podling.compile.control.errors import CarryChanged
from podling.compile.trees import Tree


class _Backward:
    """The second loop. It carries the carry's gradients, stacks those of the rows, and sums those
    of what the body closes over."""

    def __init__(
        self, body: Body, carried: int, state: Sequence[int], count: int, recompute: bool
    ) -> None:
        cotangents, gradients = body.cotangents, body.gradients
        own = [ref for i, ref in cotangents.items() if i < carried]
        needed = body.operands(list(gradients.values()), True, recompute)
        needed = [ref for ref in needed if ref not in cotangents.values()]
        self.residuals = [ref for ref in needed if ref >= 0 or ref in state]
        rows = self.residuals + [ref for ref in needed if ref in body.arguments[carried:]]
        self.saved = rows + [ref for ref in needed if ref not in rows]

        operands = [*cotangents.values(), *self.saved]
        sliced = len(cotangents) - len(own) + len(rows)
        summed = sum(i >= len(body.arguments) for i in gradients)
        step = body.extract(operands, list(gradients.values()), True)
        self.op = step.scan(count, True, len(own), sliced, summed)


def _run(body: Body, init: list[Tensor], xs: list[Tensor], count: int, recompute: bool) -> Any:
    carried, values = len(init), body.values(init + xs, count)
    # What only passes through, as a mask does, is no state and needs no stacking.
    moving = [i for i in range(carried) if body.results[i] != body.arguments[i]]
    state = {body.arguments[i]: body.results[i] for i in moving} | body.hidden
    changed = {i - carried: ref for i, ref in body.changed.items() if i >= carried}
    backward = _Backward(body, carried, list(state), count, recompute) if body.gradients else None
    residuals = backward.residuals if backward else []

    results = [*state.values(), *body.results[carried:], *changed.values(), *residuals]
    needed = [ref for ref in body.operands(results) if ref not in state]
    rows = [ref for ref in needed if ref in body.arguments[carried:]]
    operands = [*state, *rows, *(ref for ref in needed if ref not in rows)]
    op = body.extract(operands, results).scan(count, False, len(state), len(rows), 0)
    dtypes = [values[ref].dtype for ref in state] + [it.dtype for it in body.specs[carried:]]
    found = iter(op.run([values[ref] for ref in operands], dtypes, body.device))

    outputs = [next(found) if i in moving else x.detach().clone() for i, x in enumerate(init)]
    hidden = [next(found) for _ in body.hidden]
    outputs += [next(found) for _ in body.results[carried:]]
    rewritten = [(xs[i], next(found)) for i in changed]
    if backward:
        values |= zip(residuals, found, strict=True)
        everything = init + xs + body.sources
        inputs = [everything[i] for i in body.gradients]
        saved = [values[ref] for ref in backward.saved]
        attach(outputs, body.cotangents, inputs, saved, backward.op.run)
    body.write_back(hidden)
    for x, value in rewritten:
        x.detach().copy_(value)
    return outputs


def _unrolled(step: Function, carry: list[Tensor], xs: list[Tensor], count: int) -> list[Tensor]:
    rounds = []
    for i in range(count):
        outputs = step(*carry, *(x[i] for x in xs))
        carry = list(outputs[: len(carry)])
        rounds.append(outputs[len(carry) :])
    return carry + [torch.stack(ys) for ys in zip(*rounds, strict=True)]


def scan_tensors(
    name: str,
    step: Function,
    init: list[Tensor],
    xs: list[Tensor],
    count: int,
    recompute: bool = False,
    may_peel: bool = True,
) -> list[Tensor]:
    """`step` takes the carry and a row of each of `xs`. It gives the next carry, then what is to be
    stacked. With `recompute`, only the carry is kept for the backward pass."""
    if not are_on_device(init + xs) or not init + xs:
        return _unrolled(step, init, xs, count)
    device, carried = (init + xs)[0].device, len(init)
    try:
        body = trace_loop(name, step, init, [Spec.of(x, 1) for x in xs], device)
    except CarryChanged as error:
        if not (error.only_dtypes and may_peel and count):
            raise
    else:
        if count:
            return list(_run(body, init, xs, count, recompute))
        stacks = [torch.empty(0, *it.shape, dtype=it.dtype, device=device) for it in body.specs]
        return [x.clone() for x in init] + stacks[carried:]

    # Under autocast the first round may narrow the carry, so it stands before the loop.
    first = _unrolled(step, init, xs, 1)
    later = [x[1:] for x in xs]
    rest = scan_tensors(name, step, first[:carried], later, count - 1, recompute, False)
    return [*rest[:carried], *map(torch.cat, zip(first[carried:], rest[carried:], strict=True))]


def scan(
    name: str,
    function: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    count: int,
    recompute: bool = False,
    may_peel: bool = True,
) -> tuple[Any, Any]:
    """`carry, y = function(carry, x)` for each row of `xs`. All may be nested."""
    (carry_tree, carry), (row_tree, rows) = Tree.split(init), Tree.split(xs)
    y_tree, _ = Tree.split(None)

    def step(*tensors: Tensor) -> list[Tensor]:
        nonlocal y_tree
        result = function(carry_tree.fill(tensors), row_tree.fill(tensors[len(carry) :]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(f"{name}: the function must return a pair, the carry and an output.")
        y_tree, ys = Tree.split(result[1])
        return carry_tree.tensors_of(result[0], f"{name}: the carry changes its structure") + ys

    outputs = scan_tensors(name, step, carry, rows, count, recompute, may_peel)
    return carry_tree.fill(outputs), y_tree.fill(outputs[len(carry) :])
