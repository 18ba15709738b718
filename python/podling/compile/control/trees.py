"""Carries and results that are tuples, lists and dicts of tensors."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_flatten

from podling.compile.replay.arguments import is_same
from podling.compile.replay.guards import PLAIN


class Tree:
    """A nested value, but for its tensors."""

    def __init__(self, nested: Any) -> None:
        leaves, self._spec = tree_flatten(nested)
        self._kind = type(nested)
        self._others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}

    @classmethod
    def split(cls, nested: Any) -> tuple["Tree", list[Tensor]]:
        tree = cls(nested)
        return tree, tree.tensors_of(nested, "")

    def is_plain(self) -> bool:
        """Whether no tensor can hide among its other leaves."""
        return all(isinstance(it, PLAIN) for it in self._others.values())

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        given = iter(tensors)
        places = range(self._spec.num_leaves)
        return self._spec.unflatten(
            [self._others[i] if i in self._others else next(given) for i in places]
        )

    def tensors_of(self, nested: Any, complaint: str) -> list[Tensor]:
        """Those of a value that must be like this one in all else."""
        if self._kind in (list, tuple) and type(nested) in (list, tuple):
            nested = self._kind(nested)
        try:
            leaves = self._spec.flatten_up_to(nested)
        except ValueError as error:
            raise ValueError(f"{complaint}: {error}") from None
        for i, x in enumerate(leaves):
            if not (is_same(x, self._others[i]) if i in self._others else isinstance(x, Tensor)):
                expected = repr(self._others[i]) if i in self._others else "a tensor"
                found = "a tensor" if isinstance(x, Tensor) else f"a {type(x).__name__}"
                raise ValueError(
                    f"{complaint}: expected {expected}, but got {found}. Only tensors may differ."
                )
        return [x for i, x in enumerate(leaves) if i not in self._others]
