"""Autograd functions that take and return nested tensors."""

from typing import Any

import torch
from torch.utils._pytree import tree_flatten


def pytreeify(cls: Any) -> Any:
    """A decorator, after which autograd sees each tensor in the arguments and the result."""
    if not issubclass(cls, torch.autograd.Function):
        raise AssertionError(f"pytreeify: expected a torch.autograd.Function, but got {cls}.")

    class Flat(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, trees: list[Any], *leaves: Any) -> Any:
            results, tree = tree_flatten(cls.forward(ctx, *trees[0].unflatten(leaves)))
            trees.append(tree)
            ctx._trees = trees
            return tuple(results)

        @staticmethod
        def backward(ctx: Any, *incoming: Any) -> Any:
            arguments, results = ctx._trees
            given = results.unflatten(incoming)
            found = cls.backward(ctx, *(given if type(given) is tuple else (given,)))
            if arguments.num_children == 1 and not (type(found) is tuple and len(found) == 1):
                found = (found,)
            try:
                return None, *arguments.flatten_up_to(found)
            except ValueError as error:
                raise RuntimeError(
                    f"{cls.__name__}.backward must nest its gradients as the arguments are: {error}"
                ) from None

    def apply(*args: Any) -> Any:
        leaves, tree = tree_flatten(args)
        results = Flat.apply(trees := [tree], *leaves)
        return trees[1].unflatten(results)

    cls.apply = staticmethod(apply)
    return cls
