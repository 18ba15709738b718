"""Patches a module once it has been imported, and reports the patches whose target has gone."""

import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Sequence
from importlib import metadata
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any, TypeVar

from podling import _engine

Change = Callable[[Any], None]
Wrapper = TypeVar("Wrapper", bound=Callable[..., Any])

_waiting: dict[str, list[Change]] = {}
_gone: list[str] = []


class ObservedSpec(ModuleSpec):
    """Python sets `_initializing` around a module's code, and reads it at each later import. It
    has no other hook for a module that it has begun to load."""

    def imported(self) -> None:
        pass

    @property
    def _initializing(self) -> bool:
        self.imported()
        return bool(vars(self).get("_initializing"))

    @_initializing.setter
    def _initializing(self, is_running: bool) -> None:
        vars(self)["_initializing"] = is_running
        if is_running:
            self.imported()
        elif self.name in sys.modules:  # or its code has raised
            _apply(sys.modules[self.name], self.name)


def _apply(module: ModuleType, name: str) -> None:
    for change in _waiting.pop(name, ()):
        try:
            change(module)
        except (AttributeError, KeyError) as error:
            _gone.append(f"{name} ({error})")
    if _engine.started():
        report()


def on_import(name: str, change: Change) -> None:
    """Change a module once its code has run, or now if it has."""
    _waiting.setdefault(name, []).append(change)
    if (module := sys.modules.get(name)) is None:
        if (library := name.partition(".")[0]) not in sys.modules:
            _waiting.setdefault(library, [])  # whose import tells if the module has gone
        return
    spec = module.__spec__
    if spec is None or not vars(spec).get("_initializing"):
        _apply(module, name)
    elif not isinstance(spec, ObservedSpec):  # it may be what is importing Podling
        spec.__class__ = ObservedSpec


def wrap(owner: Any, name: str, wrapper: Callable[..., Any], everywhere: bool = True) -> None:
    """Send calls to `wrapper(original, ...)`. `everywhere` is wherever it was imported by name."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
    is_imported = everywhere and isinstance(owner, ModuleType)
    for module in list(sys.modules.values()) if is_imported else ():
        # Any other way to its names would make a lazy module load.
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")
            if names.get(name) is original:
                names[name] = wrapped


def patch(module: str, path: str, everywhere: bool = True) -> Callable[[Wrapper], Wrapper]:
    """A decorator, which wraps a "function" or a "Class.method" once its module is imported."""
    *owners, name = path.split(".")

    def register(wrapper: Wrapper) -> Wrapper:
        def apply(found: ModuleType) -> None:
            wrap(functools.reduce(getattr, owners, found), name, wrapper, everywhere)

        on_import(module, apply)
        return wrapper

    return register


def _is_missing(name: str) -> bool:
    """From a library that is in use. It imports nothing."""
    library, *parts = name.split(".")
    folders = getattr(sys.modules.get(library), "__path__", None)
    if folders is None:
        return False
    for part in parts:
        if (spec := PathFinder.find_spec(part, list(folders or ()))) is None:
            with contextlib.suppress(metadata.PackageNotFoundError):  # a namesake of the user's
                return bool(metadata.distribution(library))
            return False
        folders = spec.submodule_search_locations
    return False


def report() -> None:
    """Only a program that uses xla is told, so this waits for the start of the runtime."""
    for name in filter(_is_missing, list(_waiting)):
        _waiting.pop(name, None)
        _gone.append(f"{name} (there is no such module)")
    while _gone:
        warnings.warn(
            f"Podling could not adapt {_gone.pop(0)}, so that library may fail on xla or give "
            "wrong results. Install a release that Podling's docs/guide/frameworks.md lists.",
            RuntimeWarning,
            stacklevel=1,
        )


class Finder(MetaPathFinder):
    """Gives the modules that it watches a spec of the class `kind`."""

    def __init__(self, kind: type[ObservedSpec], watches: Callable[[str], bool]) -> None:
        self._kind, self._watches = kind, watches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: Any = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if self._watches(name) else None
        if spec is not None:
            spec.__class__ = self._kind
        return spec


sys.meta_path.insert(0, Finder(ObservedSpec, _waiting.__contains__))
