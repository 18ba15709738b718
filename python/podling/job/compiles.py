"""Sees each step that must be compiled, on the thread that has cut it."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from podling import _engine
from podling.job import stacks

# Each is entered before the compile, and left once the step has run.
observers: list[Callable[[_engine.Recipe], AbstractContextManager[object]]] = []

_MOST_LINES = 1 << 16
_lines: dict[int, str] = {}
_latest: dict[int, _engine.Recipe] = {}


def line_of(program: int) -> str:
    """Where the program was first cut."""
    return _lines.get(program, "an unknown line")


def count() -> int:
    """Of the programs that this process has compiled, or read from the disk cache."""
    return len(_lines)


def in_progress(device: int) -> bool:
    recipe = _latest.get(device)
    return recipe is not None and not recipe.compiled


def observe(recipe: _engine.Recipe, wait: Callable[[], None]) -> None:
    _lines[recipe.number] = stacks.line()
    _lines.pop(recipe.number - _MOST_LINES, None)
    _latest[recipe.device] = recipe
    try:
        with contextlib.ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer(recipe))
            wait()
    finally:
        _latest.pop(recipe.device, None)


def warn_once(category: type[Warning], problem_of: Callable[[_engine.Recipe], str | None]) -> None:
    """After the first step that has the problem, which is worded to follow "the step"."""
    has_warned = False

    @contextlib.contextmanager
    def observer(recipe: _engine.Recipe) -> Iterator[None]:
        nonlocal has_warned
        yield
        if not has_warned and (problem := problem_of(recipe)):
            has_warned = True
            warnings.warn(f"the step of {line_of(recipe.number)} {problem}", category, stacklevel=1)

    observers.append(observer)
