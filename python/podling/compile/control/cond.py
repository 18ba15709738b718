"""A branch that the device takes. Its backward pass takes the same one, and computes it again."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from podling.compile.control.body import Body, Operand, attach
from podling.compile.control.errors import untraceable
from podling.compile.trees import Tree


def _attach(
    predicate: Tensor, bodies: list[Body], values: list[dict[int, Operand]], outputs: list[Tensor]
) -> None:
    ends = sorted({i for body in bodies for i in body.cotangents})
    inputs = [body.sources[i] for body in bodies for i in body.gradients]
    ops, saved = [], [predicate]
    # For each operand, its place in the gradients and then the saved values.
    places = [len(ends)]
    for body, own in zip(bodies, values, strict=True):
        gradients = list(body.gradients.values())
        needed = [ref for ref in body.operands(gradients, True, True) if ref in own]
        ops.append(body.extract([*body.cotangents.values(), *needed], gradients, True))
        places += [ends.index(i) for i in body.cotangents]
        places += [len(ends) + len(saved) + i for i in range(len(needed))]
        saved += [own[ref] for ref in needed]
    op = ops[0].cond(ops[1], 0)

    def backward(operands: list[Operand], *rest: Any) -> list[Tensor]:
        return op.run([operands[i] for i in places], *rest)

    attach(outputs, ends, inputs, saved, backward)


def cond(predicate: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """What one of the functions gives, which may be nested. They close over their operands."""
    trees: list[Tree] = []

    def first() -> list[Tensor]:
        tree, tensors = Tree.split(if_true())
        trees.append(tree)
        return tensors

    def second() -> list[Tensor]:
        results = if_false()
        try:
            return trees[-1].tensors_of(results, "the branches' results differ")
        except ValueError as error:
            raise untraceable(str(error).rstrip(".")) from None

    device = predicate.device
    bodies = [Body(first, [], device), Body(second, [], device)]
    for a, b in zip(bodies[0].specs, bodies[1].specs, strict=True):
        if a[:2] != b[:2]:
            raise untraceable(f"one branch gives {a}, but the other {b}")

    predicate = predicate.detach().reshape(()).bool()
    values = [body.values([]) for body in bodies]
    ops, operands = [], [predicate]
    for body, own in zip(bodies, values, strict=True):
        results = [*body.results, *body.hidden.values()]
        needed = body.operands(results)
        ops.append(body.extract(needed, results))
        operands += [own[ref] for ref in needed]
    dtypes = [it.dtype for it in bodies[0].specs]
    found = ops[0].cond(ops[1], len(dtypes)).run(operands, dtypes, device)
    outputs, hidden = found[: len(dtypes)], found[len(dtypes) :]
    if any(body.gradients for body in bodies):
        _attach(predicate, bodies, values, outputs)
    bodies[0].write_back(hidden, predicate)
    bodies[1].write_back(hidden[len(bodies[0].hidden) :], torch.logical_not(predicate))
    return trees[-1].fill(outputs)
