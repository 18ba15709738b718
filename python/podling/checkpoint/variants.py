"""State that differs between ranks: each variant is saved, and goes back to the rank it is from."""

import collections
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from podling.checkpoint import structure
from podling.checkpoint.structure import Tree

# Each replica has its own, all estimate the same, and DistributedDataParallel keeps the first's.
_STATISTICS = re.compile(r"(^|\.)(running_mean|running_var|num_batches_tracked)$")


@dataclass(frozen=True)
class Variant:
    name: str  # in the checkpoint
    ranks: list[int]  # that hold it; the first writes it


def find(digests: Mapping[int, Mapping[str, Hashable]]) -> dict[str, list[Variant]]:
    """Of the entries that are not the same on every rank. The lowest rank's keeps the name."""
    holders: dict[str, dict[Hashable, list[int]]] = collections.defaultdict(dict)
    for rank, entries in digests.items():
        for name, digest in entries.items():
            holders[name].setdefault(digest, []).append(rank)
    return {
        name: [
            Variant(f"podling:rank{ranks[0]}:{name}" if i else name, ranks)
            for i, ranks in enumerate(groups.values())
        ]
        for name, groups in holders.items()
        if len(next(iter(groups.values()))) < len(digests)
    }


def of_rank(variants: Mapping[str, list[Variant]], rank: int) -> dict[str, Variant]:
    return {name: it for name, all_ in variants.items() for it in all_ if rank in it.ranks}


def trees_by_rank(
    trees: Mapping[int, Any], variants: Mapping[str, list[Variant]]
) -> dict[int, Any]:
    """Each naming its own variants. Equal parts are one object, which is pickled once."""
    parts: dict[str, Any] = {}
    named = {}
    for rank, tree in trees.items():
        names = {name: it.name for name, it in of_rank(variants, rank).items()}
        own = structure.renamed(tree, names)
        named[rank] = {label: parts.setdefault(repr(part), part) for label, part in own.items()}
    return named


def _united(trees: Mapping[int, Any]) -> Tree | None:
    """What serves every rank of another job. None stands where nothing does."""
    first, *others = trees.values()
    if all(it == first for it in others):
        return first
    if any(type(it) is not type(first) for it in others):
        return None
    if isinstance(first, str):
        return first if _STATISTICS.search(first) else None
    if isinstance(first, list):
        if any(len(it) != len(first) for it in others):
            return None
        return [_united({rank: it[i] for rank, it in trees.items()}) for i in range(len(first))]
    for label, holders in _holders(trees).items():
        has_ordinal = str(min(holders)) in [str(int(it)) for it in re.findall(r"[0-9]+", label)]
        if len(holders) < len(trees) and not has_ordinal:
            return None
    return _united_dict(trees)


def _holders(trees: Mapping[int, Any]) -> dict[str, list[int]]:
    holders = collections.defaultdict(list)
    for rank, tree in trees.items():
        for label in tree:
            holders[label].append(rank)
    return holders


def _united_dict(trees: Mapping[int, Any]) -> dict[str, Any]:
    return {
        label: (trees[ranks[0]][label][0], _united({it: trees[it][label][1] for it in ranks}))
        for label, ranks in _holders(trees).items()
    }


def view(trees: Mapping[int, Any], own: int | None) -> dict[str, Any]:
    """What a rank restores: all that rank `own` saved, and the top-level keys that only others had.
    Without `own`, what they have in common."""
    return _united_dict(trees) if own is None else {**_united_dict(trees), **trees[own]}
