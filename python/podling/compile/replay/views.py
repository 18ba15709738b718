"""Copies a captured function's arguments that are views, wherever it cannot tell the difference.

A slice of a dataset has another offset at each step, and so would never replay. Its copy has not.
"""

import functools
from collections.abc import Iterable

import torch

from podling.runtime.devices import is_xla


def _may_move(x: torch.Tensor) -> bool:
    return not x.requires_grad and (x._base is not None or bool(x.storage_offset()))


def any_among(given: list[torch.Tensor]) -> bool:
    return any(map(_may_move, given))


def _memory(x: torch.Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _memories(tensors: Iterable[torch.Tensor]) -> set[int]:
    return {_memory(x) for x in tensors if is_xla(x)}


def _views(given: list[torch.Tensor], reached: set[int], written: set[int] | None) -> list[int]:
    """The positions of those whose memory is theirs alone, or is known not to be written."""
    memories = list(map(_memory, given))
    return [
        i
        for i, (x, memory) in enumerate(zip(given, memories, strict=True))
        if _may_move(x)
        if (written is not None and memory not in written)
        or (memory not in reached and memories.count(memory) == 1)
    ]


def unshared(given: list[torch.Tensor], reached: list[torch.Tensor]) -> list[int]:
    """For a call that may write anywhere."""
    return _views(given, _memories(reached), None)


class Writes:
    """Which of its arguments, and of the other tensors that it holds, a recorded call writes."""

    def __init__(
        self, given: list[torch.Tensor], held: list[torch.Tensor], written: list[int]
    ) -> None:
        self._forms = [(x.shape, x.dtype) for x in given]
        self._held = held
        self._written_arguments = [i for i in written if i < len(given)]
        self._written_held = [
            held[i - len(given)] for i in written if 0 <= i - len(given) < len(held)
        ]

    @functools.cached_property
    def _memories(self) -> tuple[set[int], set[int]]:
        return _memories(self._held), _memories(self._written_held)

    def applies_to(self, given: list[torch.Tensor]) -> bool:
        return self._forms == [(x.shape, x.dtype) for x in given]

    def may_copy(self, given: list[torch.Tensor]) -> list[int]:
        """For a call that is going to do the same."""
        held, written = self._memories
        if self._written_arguments:
            written = written | _memories(given[i] for i in self._written_arguments)
        return _views(given, held, written)


def _version(x: torch.Tensor) -> int:
    return 0 if x.is_inference() else x._version


class Copies:
    def __init__(self, given: list[torch.Tensor], positions: list[int]) -> None:
        self.tensors = list(given)
        with torch.inference_mode(False):  # in which a copy would have no version
            for i in positions:
                self.tensors[i] = given[i].clone()
        pairs = ((given[i], self.tensors[i]) for i in positions)
        self._pairs = [(view, _version(view), copy, copy._version) for view, copy in pairs]

    def write_back(self, name: str) -> None:
        if any(_version(view) != version for view, version, _, _ in self._pairs):
            raise RuntimeError(
                f"capture: '{name}' has written to the memory of an argument that is a view, by a "
                "route that could not be foreseen, while it had a copy. Pass a clone() instead."
            )
        for view, _, copy, version in self._pairs:
            if copy._version != version:
                view.copy_(copy)
