"""Finds whether a program does the work of an earlier one, and what has changed between them."""

import collections
import dataclasses
import functools
import math
import os
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from types import CodeType

import torch

from podling import _engine
from podling.job import stacks

# Two programs with less than this share of their ops in common are different work.
_LEAST_SIMILARITY = 0.5
FEWEST_OPS = 8  # a smaller program is a meter, or one of somebody who tries things out
_COMPARED, _COMPARED_OF_ONE_WORK = 64, 8  # earlier programs
# Sizes that are all some multiple of this much or more apart have been padded.
_FINEST_BUCKET = 8
_OPTIMIZERS = os.path.dirname(torch.optim.__file__)
_SIZED_BY_VALUES = ("nonzero", "unique", "bincount", "repeat_interleave", "one_hot")

# The kinds of change in which a size varies.
OF_BATCHES = ("shape", "bucket", "last batch")
_SIZES = (*OF_BATCHES, "growth", "mask", "size")

Type = tuple[str, list[int]]
Op = tuple[str, int, list[int], list[Type], int, int]


@dataclass(frozen=True)
class Change:
    kind: str  # one that `remedies` knows
    what: str
    stack: int = 0  # of the op at fault
    is_inherited: bool = False  # from the program that gave this one its input

    @property
    def lines(self) -> list[str]:
        return lines_of(self.stack)

    @property
    def code(self) -> CodeType | None:
        """The innermost that is the user's or a library's."""
        return next((it for it, _ in _engine.frames(self.stack) if not stacks.is_core(it)), None)

    @property
    def is_users(self) -> bool:
        return self.code is not None and stacks.is_users(self.code)

    def __str__(self) -> str:
        return f"{self.what}, {self.lines[0]}" if self.lines else self.what


@dataclass
class Work:
    """What the programs that do the same work share."""

    first_step: int
    programs: int = 1
    # Of each input that has changed, by its position.
    shapes: dict[int, set[tuple[int, ...]]] = field(default_factory=dict)


@functools.lru_cache(maxsize=1 << 14)
def lines_of(stack: int) -> list[str]:
    return stacks.blamed(_engine.frames(stack))


@functools.lru_cache(maxsize=1 << 14)
def _site_of(stack: int) -> int:
    """With all its callers, since training and evaluation share the model's lines."""
    frames = _engine.frames(stack)
    return hash(tuple((it.co_filename, line) for it, line in frames if not stacks.is_core(it)))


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
    """Of a recipe, on the thread that has cut it. Most is worked out when it is first compared."""

    def __init__(self, recipe: _engine.Recipe, step: int, knows_lines: bool) -> None:
        self.recipe, self.step, self._knows_lines = recipe, step, knows_lines
        self.cut, self.has_grad = _engine.current_stack(), torch.is_grad_enabled()
        self.work = Work(step)
        self.change: Change | None = None

    @functools.cached_property
    def ops(self) -> list[Op]:
        return self.recipe.ops()

    @functools.cached_property
    def inputs(self) -> list[_engine.RecipeInput]:
        return self.recipe.inputs

    @functools.cached_property
    def producers(self) -> list[tuple[Op, Type]]:
        """By slot."""
        return [(op, result) for op in self.ops for result in op[3]]

    def type_of(self, ref: int) -> Type:
        return self.inputs[~ref].type if ref < 0 else self.producers[ref][1]

    def passes_on(self, kind: Type, to: "Summary") -> bool:
        """Whether a later program's input of this type may have its size from this one's change."""
        if self.change is None or self.change.kind not in _SIZES:
            return False
        if self.change.kind == "growth" and self.has_grad != to.has_grad:
            return False  # what grows in an evaluation does not reach the training
        batch = range(-len(self.inputs), 0) if self.change.kind in OF_BATCHES else ()
        return any(self.type_of(ref) == kind for ref in (*self.recipe.outputs, *batch))

    @functools.cached_property
    def calls(self) -> collections.Counter[Hashable]:
        """A helper that is given a tensor of another dtype or rank does other work."""
        return collections.Counter(
            (name, self._knows_lines and _site_of(stack), *((it, len(dims)) for it, dims in types))
            for name, _, _, types, stack, _ in self.ops
        )

    @functools.cached_property
    def phases(self) -> frozenset[str]:
        return frozenset(_phase_of(op[4]) for op in self.ops if op[4]) - {"forward"}

    @functools.cached_property
    def role(self) -> Hashable:
        """What programs must agree in to do the same work."""
        if not self._knows_lines:
            return _site_of(self.cut), self.has_grad
        return self.phases or self.has_grad

    @functools.cached_property
    def places(self) -> set[tuple[str, str]]:
        return {_place_of(op[0], op[4]) for op in self.ops}

    def may_be_first_pass(self) -> bool:
        """In a job that trains, one line may serve many layers or metrics within a step."""
        if self.change is None or self.change.kind in ("growth", "mask"):
            return False
        is_first_step = self.step == 0 and (self.has_grad or bool(self.phases))
        return is_first_step or (self.step == self.work.first_step and len(self.ops) < FEWEST_OPS)

    def similarity(self, other: "Summary") -> float:
        if self.role != other.role:
            return 0
        return (self.calls & other.calls).total() / max(len(self.ops), len(other.ops), 1)


def _closest(new: Summary, earlier: Iterable[Summary]) -> Summary | None:
    """Of equals, the last."""

    def closeness(it: Summary) -> tuple[float, int]:
        pairs = zip(it.inputs, new.inputs, strict=False)
        return new.similarity(it), sum(old.type == now.type for old, now in pairs)

    related = [it for it in earlier if new.similarity(it) >= _LEAST_SIMILARITY]
    return max(reversed(related), key=closeness, default=None)


def _type_change(old: Type, new: Type) -> str:
    if len(old[1]) != len(new[1]):
        return f"shape: {old[1]} -> {new[1]}"
    sizes = enumerate(zip(old[1], new[1], strict=True))
    changed = [f"dimension {dim}: {a} -> {b}" for dim, (a, b) in sizes if a != b]
    return ", ".join(changed) or f"dtype: {old[0]} -> {new[0]}"


def _tiles(sharding: _engine.Sharding | None) -> str:
    return " x ".join(map(str, sharding.tile_counts())) + " tiles" if sharding else "replicated"


def _kind_of(shapes: set[tuple[int, ...]]) -> str:
    """Tells batches that need padding from those that have it."""
    rows, *lengths = [set(sizes) for sizes in zip(*shapes, strict=False)] or [set()]
    varying = [sizes for sizes in lengths if len(sizes) > 1] + [rows] * (len(rows) > 2)
    strides = [math.gcd(*(size - min(sizes) for size in sizes)) for sizes in varying]
    return "last batch" if not strides else "bucket" if min(strides) >= _FINEST_BUCKET else "shape"


def _other_input(old: Summary, new: Summary, ref: int, op: Op, earlier: list[Summary]) -> Change:
    """The fault lies where the new size was made, which may be in an earlier program."""
    before, after = old.type_of(ref), new.type_of(ref)
    what = _type_change(before, after)
    if before[1] == after[1]:
        return Change("dtype", f"input {~ref}, {what}", op[4])
    since = earlier[earlier.index(old) :]
    for it in reversed(since):
        for name, _, operands, results, stack, _ in it.ops:
            if name == "cat" and results == [after] and before in map(it.type_of, operands):
                return Change("growth", f"cat makes a tensor grow, {what}", stack)
    for it in reversed(earlier):
        # A size that the device's work sets may come from a program that was compiled long ago.
        is_candidate = it.change and (it in since or it.change.kind in ("mask", "size"))
        if it.change and is_candidate and it.work is not old.work and it.passes_on(after, new):
            return dataclasses.replace(it.change, is_inherited=True)
    shapes = old.work.shapes.setdefault(~ref, set())
    shapes |= {tuple(before[1]), tuple(after[1])}
    return Change(_kind_of(shapes), f"input {~ref}, {what}", op[4])


def _other_ops(old: Summary, new: Summary, start: int) -> Change:
    """What only one of them runs, if there is any, else the line at which they part."""
    has_lines = all(any(op[4] for op in it.ops) for it in (old, new))
    for own, other, verb in ((new, old, "now runs"), (old, new, "no longer runs")):
        for name, *_, stack, _ in own.ops if has_lines else ():
            if lines_of(stack) and _place_of(name, stack) not in other.places:
                return Change("branch", f"{name} {verb}", stack)
    if start < min(len(old.ops), len(new.ops)):
        was, now = old.ops[start][0], new.ops[start][0]
        what = f"{now} runs in place of {was}" if was != now else f"{now} takes other tensors"
        return Change("ops", what, new.ops[start][4])
    longer = max(old, new, key=lambda it: len(it.ops))
    what = f"the step has {len(new.ops)} ops, not {len(old.ops)}"
    return Change("ops", what, longer.ops[start][4])


def _other_outputs(old: Summary, new: Summary) -> Change:
    for slot in sorted(set(new.recipe.outputs) - set(old.recipe.outputs)):
        name, *_, stack, _ = new.producers[slot][0]
        return Change("outputs", f"the result of {name} is now kept", stack)
    return Change("outputs", "other tensors are kept or overwritten")


def _find(old: Summary, new: Summary, earlier: list[Summary]) -> Change:
    alike = []
    for was, now in zip(old.ops, new.ops, strict=False):
        if (was[0], was[2]) != (now[0], now[2]):
            break
        alike.append((was, now))
    # Inputs come first, since ranges and fills take their sizes from them.
    for op, ref in ((now, ref) for _, now in alike for ref in now[2] if ref < 0):
        before, after = old.inputs[~ref], new.inputs[~ref]
        if before.type != after.type:
            return _other_input(old, new, ref, op, earlier)
        if before.sharding is not after.sharding:
            what = f"{_tiles(before.sharding)} -> {_tiles(after.sharding)}"
            return Change("sharding", f"input {~ref}: {what}", op[4])
    for was, (name, number, _, results, stack, _) in alike:
        for before_type, after_type in zip(was[3], results, strict=False):
            if before_type != after_type:
                kind = "mask" if any(it in name for it in _SIZED_BY_VALUES) else "size"
                what = f"the result of {name}, {_type_change(before_type, after_type)}"
                return Change("dtype" if before_type[1] == after_type[1] else kind, what, stack)
        if was[1] != number:
            return Change("argument", f"{name} has another fixed argument", stack)
    if len(alike) < max(len(old.ops), len(new.ops)):
        return _other_ops(old, new, len(alike))
    return _other_outputs(old, new)


class History:
    """The latest programs. Unless each op's line is known, the line that cut them stands in."""

    def __init__(self, knows_lines: bool) -> None:
        self._knows_lines = knows_lines
        self._latest: list[Summary] = []

    def add(self, recipe: _engine.Recipe, step: int = 0) -> Summary:
        """`step` counts the optimizer's steps so far."""
        new = Summary(recipe, step, self._knows_lines)
        if recipe.cause == "eager":
            return new
        earlier = [it for it in self._latest if it.recipe.device == recipe.device]
        # The first step also makes the weights and the optimizer's state, so the next one differs.
        later = [it for it in earlier[1:] if it.step > 1 or step == 0]
        if old := _closest(new, earlier):
            change = _find(old, new, earlier)
            if old not in later and change.kind not in (*_SIZES, "argument"):
                change = dataclasses.replace(change, kind="warm-up")
                if steady := _closest(new, later):
                    old, change = steady, _find(steady, new, earlier)
            new.work, new.change = old.work, change
            new.work.programs += 1
        stale = [it for it in earlier if it.work is new.work][: 1 - _COMPARED_OF_ONE_WORK]
        self._latest = [*(it for it in self._latest if it not in stale), new][-_COMPARED:]
        return new
