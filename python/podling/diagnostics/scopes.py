"""Names for parts of a step, which reach the timeline and the programs' metadata."""

import contextlib
import threading
import time
import weakref
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from podling import _engine
from podling.diagnostics import timeline
from podling.runtime import steps


class _Entered(threading.local):
    def __init__(self) -> None:
        self.paths = [""]
        self.modules: list[torch.nn.Module] = []
        self.starts: list[int] = []


_entered = _Entered()
_child_names: "weakref.WeakKeyDictionary[torch.nn.Module, dict[int, str]]"
_child_names = weakref.WeakKeyDictionary()


def _enter(name: str) -> None:
    outer = _entered.paths[-1]
    _entered.paths.append(f"{outer}/{name}" if outer else name)
    _engine.set_scope(_entered.paths[-1].encode(errors="replace").decode())


def _leave() -> None:
    _entered.paths.pop()
    _engine.set_scope(_entered.paths[-1].encode(errors="replace").decode())


class Trace(contextlib.ContextDecorator):
    """Names the ops that are recorded within it. Keywords are shown on the timeline."""

    def __init__(self, name: str, **kwargs: Any) -> None:
        self.name = str(name)
        self._label = " ".join([self.name, *(f"{key}={value}" for key, value in kwargs.items())])

    def __enter__(self) -> "Trace":
        _entered.starts.append(time.time_ns())
        _enter(self.name)
        return self

    def __exit__(self, *_: object) -> None:
        _leave()
        timeline.add("scope", self._label, _entered.starts.pop())


class StepTrace(Trace):
    """The same for a whole step, which it syncs at its end."""

    def __exit__(self, kind: object = None, *_: object) -> None:
        try:
            if kind is None:
                steps.sync()
        finally:
            super().__exit__()


def trace_me(scope: str) -> Trace:
    return Trace(scope)


def _name_within(outer: torch.nn.Module, module: torch.nn.Module) -> str | None:
    if outer not in _child_names:
        _child_names[outer] = {id(child): name for name, child in outer.named_modules()}
    return _child_names[outer].get(id(module))


def _enter_module(module: torch.nn.Module, _inputs: Any) -> None:
    if not torch.compiler.is_compiling():
        name = _name_within(_entered.modules[-1], module) if _entered.modules else None
        _entered.modules.append(module)
        _enter(name or type(module).__name__)


def _leave_module(module: torch.nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and _entered.modules[-1:] == [module]:
        _entered.modules.pop()
        _leave()


_naming = threading.Lock()
_hooks: list[Any] = []
_namers: set[object] = set()


def name_modules(who: object) -> None:
    """Each module's forward pass is a scope, until all who have asked for that stop it."""
    with _naming:
        _namers.add(who)
        if not _hooks:
            _hooks.append(register_module_forward_pre_hook(_enter_module))
            _hooks.append(register_module_forward_hook(_leave_module, always_call=True))


def stop_naming_modules(who: object) -> None:
    with _naming:
        _namers.discard(who)
        while _hooks and not _namers:
            _hooks.pop().remove()
