"""`torch_xla.compile`, which makes a stretch of code one step, and eager mode for the rest."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast, overload

from podling import _engine
from podling.runtime import steps

Function = TypeVar("Function", bound=Callable[..., Any])
Graph = tuple[int, ...]


@dataclass
class _Entry:
    name: str
    full_graph: bool
    known: set[Graph]
    digests: list[int] = field(default_factory=list)


class _Entries(threading.local):
    def __init__(self) -> None:
        self.open: list[_Entry] = []


class _Eager:
    """The engine has one switch for all threads, which is off while any is in a region."""

    def __init__(self) -> None:
        self.wanted = False
        self._regions = 0
        self._lock = threading.Lock()

    def update(self, more_regions: int = 0) -> None:
        with self._lock:
            self._regions += more_regions
            _engine.set_eager(self.wanted and not self._regions)


_entries, _eager = _Entries(), _Eager()
# A `with` statement makes a new object each time, so its graphs are kept by its place in the code.
_graphs_by_line: dict[Any, set[Graph]] = {}


def inside() -> bool:
    return bool(_entries.open)


def _full_graph_entry() -> _Entry | None:
    return next((entry for entry in _entries.open if entry.full_graph), None)


def _update_engine() -> None:
    entry = _full_graph_entry() or (_entries.open[-1] if _entries.open else None)
    _engine.set_region(entry.name if entry else None, bool(entry and entry.full_graph))


@contextmanager
def allowing_reads() -> Iterator[None]:
    """For what a library does once, to set itself up, in a step that may have `full_graph`."""
    _engine.set_region(None, False)
    try:
        yield
    finally:
        _update_engine()


def _sync() -> None:
    _engine.sync()
    if digest := _engine.graph_digest():
        for entry in _entries.open:
            entry.digests.append(digest)


class Region:
    """A context manager, or a decorator."""

    def __init__(self, full_graph: bool, name: str | None, max_graphs: int | None) -> None:
        if max_graphs is not None and (not isinstance(max_graphs, int) or max_graphs < 1):
            raise ValueError(
                "torch_xla.compile: max_different_graphs must be None or a whole number from 1, "
                f"but is {max_graphs!r}."
            )
        self._full_graph, self._name, self._max_graphs = full_graph, name, max_graphs

    def __call__(self, function: Function) -> Function:
        name = self._name or getattr(function, "__name__", type(function).__name__)
        known: set[Graph] = set()

        # Not the __dict__, which for a Module would be a stale copy of its state.
        @functools.wraps(function, updated=())
        def compiled(*args: Any, **kwargs: Any) -> Any:
            self._begin(name, known)
            try:
                result = function(*args, **kwargs)
            except BaseException:
                self._pop()
                raise
            self._end()
            return result

        return cast(Function, compiled)

    def __enter__(self) -> None:
        caller = sys._getframe(1)
        line = f"{caller.f_code.co_name}:{caller.f_lineno}"
        known = _graphs_by_line.setdefault((caller.f_code, line, self._name), set())
        self._begin(self._name or line, known)

    def __exit__(self, error_type: type | None, *_: Any) -> None:
        self._end() if error_type is None else self._pop()

    def _begin(self, name: str, known: set[Graph]) -> None:
        if not _full_graph_entry():
            _sync()
        _entries.open.append(_Entry(name, self._full_graph, known))
        try:
            _update_engine()
        except BaseException:  # the runtime could not start
            _entries.open.pop()
            raise
        _eager.update(+1)

    def _pop(self) -> None:
        """What has been recorded stays on the tape, and runs with whatever comes next."""
        _entries.open.pop()
        _eager.update(-1)
        _update_engine()

    def _end(self) -> None:
        entry = _entries.open[-1]
        entry.full_graph = False
        if _full_graph_entry():  # it is a part of that one's graph
            return self._pop()
        try:
            _update_engine()
            _sync()
        finally:
            self._pop()
        steps.run_closures()
        self._count(entry)

    def _count(self, entry: _Entry) -> None:
        graph = tuple(entry.digests)
        if self._max_graphs is None or not graph or graph in entry.known:
            return
        if len(entry.known) >= self._max_graphs:
            raise RuntimeError(
                f"torch_xla.compile: '{entry.name}' has max_different_graphs={self._max_graphs}, "
                "but has just run one more. Keep its shapes and branches the same, or raise the "
                "limit; an optimizer's first step is a graph of its own. PT_XLA_DEBUG=1 tells "
                "what changed."
            )
        entry.known.add(graph)


@overload
def compile(
    f: Function, full_graph: bool = ..., name: str | None = ..., max_different_graphs: Any = ...
) -> Function: ...
@overload
def compile(
    f: None = ..., full_graph: bool = ..., name: str | None = ..., max_different_graphs: Any = ...
) -> Region: ...
def compile(
    f: Any = None,
    full_graph: bool = False,
    name: str | None = None,
    max_different_graphs: int | None = None,
) -> Any:
    """Run each call of `f`, or without it the body of a `with`, as a step of its own."""
    if f is not None and not callable(f):
        raise TypeError(
            f"torch_xla.compile: expected a function or a Module, but got {type(f).__name__}. "
            "Give the options by keyword."
        )
    region = Region(full_graph, name, max_different_graphs)
    return region if f is None else region(f)


def step() -> Region:
    """`compile()` under its older name."""
    return compile()


def eager_mode(enable: bool) -> None:
    """Run each op outside of `compile` at once, as a program of its own."""
    if enable and not inside():
        _engine.flush()
    _eager.wanted = bool(enable)
    _eager.update()


def is_eager_mode() -> bool:
    return _eager.wanted and not inside()


@contextmanager
def eager_mode_context(enable: bool) -> Iterator[bool]:
    previous = _eager.wanted
    eager_mode(enable)
    try:
        yield previous
    finally:
        eager_mode(previous)
