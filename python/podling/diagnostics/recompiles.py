"""Finds what has changed between a step that must be compiled and the closest earlier one."""

import collections
import functools
import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from podling import _engine
from podling.job import stacks

# Two steps with less than this share of their ops in common are different work.
_LEAST_SIMILARITY = 0.5
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)

Type = tuple[str, list[int]]

REMEDIES = {
    "shape": "Each new shape is a new program. Pad to a few sizes, as podling.PadCollator does, "
    "and drop or pad a short last batch.",
    "argument": "A size, an offset or an option of an op is part of the program. Keep it fixed, "
    "or pass what moves as a tensor of indices.",
    "branch": "Each path through Python's branches is a program. Choose on the device with "
    "torch.where, or scale by a number that may be 0.",
    "ops": "Each sequence of ops is a program. Run each loop and each layer equally often in every "
    "step, and mask what is not wanted.",
    "sharding": "Mark the tensor with mark_sharding, so that it is split alike in every step.",
    "outputs": "Every tensor that is still held is a result of the program. Keep the same ones in "
    "every step.",
}


@dataclass(frozen=True)
class Change:
    kind: str  # a key of REMEDIES
    what: str
    lines: list[str]

    def __str__(self) -> str:
        return f"{self.what}, {self.lines[0]}" if self.lines else self.what


@functools.lru_cache(maxsize=1 << 14)
def lines_of(stack: int) -> list[str]:
    return stacks.lines(_engine.frames(stack))


@functools.lru_cache(maxsize=1 << 14)
def _phase_of(stack: int) -> str:
    codes = [code for code, _ in _engine.frames(stack)]
    if any(code.co_name == "_engine_run_backward" for code in codes):
        return "backward"
    return "optimizer" if any(it.co_filename.startswith(_OPTIMIZERS) for it in codes) else "forward"


def _place_of(name: str, stack: int) -> tuple[str, str]:
    """Autograd and optimizers choose their own ops, by whether a gradient or a state exists."""
    return "".join(lines_of(stack)[:1]), name if _phase_of(stack) == "forward" else ""


class Summary:
    """Of a recipe. It is worked out when it is first compared."""

    def __init__(self, recipe: _engine.Recipe) -> None:
        self.recipe = recipe

    @functools.cached_property
    def ops(self) -> list[tuple[str, int, list[int], list[Type], int, int]]:
        return self.recipe.ops()

    @functools.cached_property
    def inputs(self) -> list[_engine.RecipeInput]:
        return self.recipe.inputs

    @functools.cached_property
    def names(self) -> collections.Counter[str]:
        return collections.Counter(op[0] for op in self.ops)

    @functools.cached_property
    def phases(self) -> set[str]:
        return {_phase_of(op[4]) for op in self.ops if op[4]} | {"forward"}

    @functools.cached_property
    def places(self) -> set[tuple[str, str]]:
        return {_place_of(op[0], op[4]) for op in self.ops}

    def similarity(self, other: "Summary") -> float:
        shared = (self.names & other.names).total() / max(len(self.ops), len(other.ops), 1)
        return shared if self.phases == other.phases else 0


def closest(new: Summary, earlier: Iterable[Summary]) -> Summary | None:
    """Of equals, the last."""
    related = [it for it in earlier if new.similarity(it) >= _LEAST_SIMILARITY]
    return max(reversed(related), key=new.similarity, default=None)


def _type_change(old: Type, new: Type) -> str:
    if len(old[1]) != len(new[1]):
        return f"shape: {old[1]} -> {new[1]}"
    sizes = enumerate(zip(old[1], new[1], strict=True))
    changed = [f"dimension {dim}: {a} -> {b}" for dim, (a, b) in sizes if a != b]
    return ", ".join(changed) or f"dtype: {old[0]} -> {new[0]}"


def _tiles(sharding: _engine.Sharding | None) -> str:
    return " x ".join(map(str, sharding.tile_counts())) + " tiles" if sharding else "replicated"


def _other_ops(old: Summary, new: Summary, start: int) -> Change:
    """What only one of them runs, if there is any, else the line at which they part."""
    for own, other, verb in ((new, old, "now runs"), (old, new, "no longer runs")):
        for name, *_, stack, _ in own.ops:
            if (lines := lines_of(stack)) and _place_of(name, stack) not in other.places:
                return Change("branch", f"{name} {verb}", lines)
    if start < min(len(old.ops), len(new.ops)):
        was, now = old.ops[start][0], new.ops[start][0]
        what = f"{now} runs in place of {was}" if was != now else f"{now} takes other tensors"
        return Change("ops", what, lines_of(new.ops[start][4]))
    longer = max(old, new, key=lambda it: len(it.ops))
    what = f"the step has {len(new.ops)} ops, not {len(old.ops)}"
    return Change("ops", what, lines_of(longer.ops[start][4]))


def _other_outputs(old: Summary, new: Summary) -> Change:
    producers = [op for op in new.ops for _ in op[3]]
    for slot in sorted(set(new.recipe.outputs) - set(old.recipe.outputs)):
        name, *_, stack, _ = producers[slot]
        return Change("outputs", f"the result of {name} is now kept", lines_of(stack))
    return Change("outputs", "other tensors are kept or overwritten", [])


def find(old: Summary, new: Summary) -> Change:
    for index, (was, now) in enumerate(zip(old.ops, new.ops, strict=False)):
        name, number, operands, results, stack, _ = now
        if (was[0], was[2]) != (name, operands):
            return _other_ops(old, new, index)
        for position in (~ref for ref in operands if ref < 0):
            before, after = old.inputs[position], new.inputs[position]
            if before.type != after.type:
                what = _type_change(before.type, after.type)
                return Change("shape", f"input {position}, {what}", lines_of(stack))
            if before.sharding is not after.sharding:
                what = f"{_tiles(before.sharding)} -> {_tiles(after.sharding)}"
                return Change("sharding", f"input {position}: {what}", lines_of(stack))
        for before_type, after_type in zip(was[3], results, strict=False):
            if before_type != after_type:
                what = _type_change(before_type, after_type)
                return Change("shape", f"the result of {name}, {what}", lines_of(stack))
        if was[1] != number:
            return Change("argument", f"{name} has another fixed argument", lines_of(stack))
    if len(old.ops) != len(new.ops):
        return _other_ops(old, new, min(len(old.ops), len(new.ops)))
    return _other_outputs(old, new)
