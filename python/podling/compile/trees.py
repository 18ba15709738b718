"""Arguments, carries and results that are tuples, lists and dicts of tensors."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_structure

from podling.compile.replay.arguments import is_same
from podling.compile.replay.guards import PLAIN


@dataclass(eq=False)
class Tree:
    """A nested value, but for its tensors."""

    spec: TreeSpec
    others: dict[int, Any]  # by their places among the leaves
    is_flat: bool = False  # a tensor or a tuple of them, which a replay takes without pytree

    @classmethod
    def split(cls, nested: Any) -> tuple["Tree", list[Tensor]]:
        if isinstance(nested, Tensor):
            return _ONE_TENSOR, [nested]
        if type(nested) is tuple and all(isinstance(x, Tensor) for x in nested):
            return _tuple_of(len(nested)), list(nested)
        leaves, spec = tree_flatten(nested)
        others = {i: x for i, x in enumerate(leaves) if not isinstance(x, Tensor)}
        return cls(spec, others), [x for x in leaves if isinstance(x, Tensor)]

    def is_plain(self) -> bool:
        """Whether no tensor can hide among its other leaves."""
        return all(isinstance(it, PLAIN) for it in self.others.values())

    def equals(self, other: "Tree") -> bool:
        return self is other or (
            self.others.keys() == other.others.keys()
            and all(map(is_same, self.others.values(), other.others.values()))
            and self.spec == other.spec
        )

    def fill(self, tensors: Sequence[Tensor]) -> Any:
        if self.is_flat:
            return tensors[0] if self is _ONE_TENSOR else tuple(tensors[: self.spec.num_leaves])
        given, others = iter(tensors), self.others
        places = range(self.spec.num_leaves)
        return self.spec.unflatten([others[i] if i in others else next(given) for i in places])

    def tensors_of(self, nested: Any, complaint: str) -> list[Tensor]:
        """Those of a value that must be like this one in all else."""
        if self.spec.type in (list, tuple) and type(nested) in (list, tuple):
            nested = self.spec.type(nested)
        try:
            leaves = self.spec.flatten_up_to(nested)
        except ValueError as error:
            raise ValueError(f"{complaint}: {error}") from None
        for i, x in enumerate(leaves):
            if not (is_same(x, self.others[i]) if i in self.others else isinstance(x, Tensor)):
                expected = repr(self.others[i]) if i in self.others else "a tensor"
                found = "a tensor" if isinstance(x, Tensor) else f"a {type(x).__name__}"
                raise ValueError(
                    f"{complaint}: expected {expected}, but got {found}. Only tensors may differ."
                )
        return [x for i, x in enumerate(leaves) if i not in self.others]


_ONE_TENSOR = Tree(tree_structure(0), {}, is_flat=True)


@functools.cache
def _tuple_of(count: int) -> Tree:
    return Tree(tree_structure((0,) * count), {}, is_flat=True)
