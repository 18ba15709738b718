"""Whether two calls' arguments are the same, and what a call does to their lists and dicts."""

import copy
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch.utils._pytree import SUPPORTED_NODES

from podling.compile.replay.guards import PLAIN

# For some of the arguments' containers, by their numbers, the keys that a call has removed.
Removals = dict[int, list[Any]]


def is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, PLAIN) and repr(a) == repr(b))


def _containers(nested: Any) -> Iterator[Any]:
    """Those that `Tree.fill` makes anew."""
    if type(nested) in SUPPORTED_NODES or isinstance(nested, tuple):
        if isinstance(nested, dict | list | deque):
            yield nested
        if isinstance(nested, dict | list | deque | tuple):
            for item in nested.values() if isinstance(nested, dict) else nested:
                yield from _containers(item)


def _entries(container: Any) -> list[tuple[Any, int]]:
    items = container.items() if isinstance(container, dict) else enumerate(container)
    return [(key, id(item)) for key, item in items]


class Mutations:
    """A function gets copies of its arguments' lists and dicts. This passes its changes on."""

    def __init__(self, given: Any, filled: Any) -> None:
        pairs = list(zip(_containers(given), _containers(filled), strict=True))
        self._pairs = [(original, used, copy.copy(used)) for original, used in pairs]
        self._originals = {
            id(used[key]): original[key] for original, used in pairs for key, _ in _entries(used)
        }

    def removals(self) -> Removals | None:
        """None if it has done more than remove keys, as `batch.pop("labels")` does."""
        removals = {}
        for i, (_, used, before) in enumerate(self._pairs):
            gone = [key for key in before if key not in used] if isinstance(used, dict) else []
            if _entries(used) != [it for it in _entries(before) if it[0] not in gone]:
                return None
            if gone:
                removals[i] = gone
        return removals

    def write_back(self) -> None:
        for original, used, before in self._pairs:
            if _entries(used) == _entries(before):
                continue
            original.clear()
            if isinstance(used, dict):
                original |= {key: self._originals.get(id(it), it) for key, it in used.items()}
            else:
                original.extend(self._originals.get(id(it), it) for it in used)


def remove(given: Any, removals: Removals) -> None:
    containers = list(_containers(given))
    for i, keys in removals.items():
        for key in keys:
            del containers[i][key]
