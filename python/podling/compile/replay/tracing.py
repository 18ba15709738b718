"""The functions that one call has run. They tell which Python state it can have read."""

import contextlib
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from enum import IntEnum
from types import CodeType, ModuleType
from typing import Any

from podling import _engine
from podling.compile.replay.bytecode import reads_of
from podling.job import stacks

# Their functions in C depend on nothing but their arguments and the settings below.
_PURE_LIBRARIES = (
    *("podling", "podling_host", "torch", "torchvision", "numpy", "pybind11_builtins"),
)
_SETTING = re.compile(r"_?(get|is)_\w+")
# Functions in C that read the world outside the process, by their module.
_INPUT = {
    module: re.compile(names)
    for modules, names in {
        "time _socket select _random _sqlite3 _posixsubprocess _queue resource": ".*",
        "posix": r"(?!fspath|getpid|write|_path_).*",
        "io _io": r"open.*|read.*|getvalue",
        "datetime": "now|utcnow|today",
        "builtins": "input",
    }.items()
    for module in modules.split()
}
# Dynamo's own guards read what the original code would have, where no trace sees it.
_COMPILED = "runs torch.compile, which is not needed inside it"
_HIDDEN_READS = ("eval", "exec", "globals")
# PyTorch's only look up a name that their caller has spelled out.
_LOOKUPS = ("__getattr__", "__getattribute__", "__setattr__", "__delattr__")


class Access(IntEnum):
    """Which of an object's attributes a call may have read."""

    USERS = 0  # those that the user's code names
    NAMED = 1  # those that any code names, since a library has had the object
    ALL = 2


def access_of(code: CodeType) -> Access:
    """To what is in its variables."""
    if reads_of(code).reflects and not (stacks.is_core(code) and code.co_name in _LOOKUPS):
        return Access.ALL
    return Access.USERS if stacks.is_users(code) else Access.NAMED


def _is_exempt(code: CodeType) -> bool:
    """Podling's, and the search for a module, with which libraries ask what is installed."""
    if code.co_name == "remove" and code.co_filename == weakref.__file__:
        return True  # a weak dict's callback, which runs in whatever call its item dies in
    return stacks.is_ours(code) or code.co_filename.startswith("<frozen importlib")


def _module_name(owner: Any) -> str:
    if isinstance(owner, type):
        return str(owner.__module__)
    return owner.__name__ if isinstance(owner, ModuleType) else str(owner or "builtins")


class Trace:
    def __init__(self, tracer: _engine.CallTracer, earlier: Iterable["Trace"]) -> None:
        # With their globals, by the ids of both: equal code in two modules is two functions.
        self.functions: dict[tuple[int, int], tuple[CodeType, dict[str, Any]]] = {}
        self.access: dict[int, Access] = {}  # by an object's id
        self.settings: set[Callable[[], Any]] = set()  # PyTorch's getters
        self.obstacle = _COMPILED if tracer.has_given_up() else None
        self.reads_rate = False
        self._receivers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

        for code, namespace, variables, receivers in tracer.functions():
            if code.co_name == "<module>":
                self.obstacle = "imports a module"
            if _is_exempt(code):
                continue
            if code.co_name == "compile_wrapper" and stacks.is_core(code):
                self.obstacle = _COMPILED
            self.functions[id(code), id(namespace)] = code, namespace
            if access := access_of(code):
                self.access |= {it: max(access, self.access.get(it, access)) for it in variables}
            if not stacks.is_core(code):
                self._receivers.update((id(it), it) for it in receivers)
                self.reads_rate |= "lr" in reads_of(code).strings
        self._lasting = {key for trace in earlier for key in trace._receivers}
        for name, owner, caller in tracer.builtins():
            self._note_builtin(name, owner, caller)

    def receivers(self) -> list[Any]:
        """The objects from before the call whose methods ran, perhaps as hooks that C++ holds."""
        return [item for key, item in self._receivers.items() if key in self._lasting]

    def _note_builtin(self, name: str, owner: Any, caller: CodeType) -> None:
        # A method counts for the class that defines it, and pybind11's for no class at all.
        if isinstance(owner, type):
            owner = next((base for base in owner.__mro__[::-1] if name in vars(base)), owner)
        module = _module_name(owner)
        library = module.partition(".")[0]
        if module in ("torch", "torch._C") and _SETTING.fullmatch(name):
            with contextlib.suppress(AttributeError):
                self.settings.add(getattr(sys.modules[module], name))
        if _is_exempt(caller):
            return
        if (
            (library in _INPUT and _INPUT[library].fullmatch(name))
            or (library == "builtins" and name in _HIDDEN_READS and not stacks.is_core(caller))
            or (library not in sys.stdlib_module_names and library not in _PURE_LIBRARIES)
        ):
            self.obstacle = f"calls `{module}.{name}`, whose result cannot be checked"
