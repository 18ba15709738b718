"""Unpickles data, and no code: a pickle can name only what is listed here, and imports nothing."""

import argparse
import collections
import contextlib
import copyreg
import datetime
import decimal
import enum
import fractions
import functools
import io
import pathlib
import pickle
import random
import types
import uuid
from _compat_pickle import IMPORT_MAPPING, NAME_MAPPING
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy as np
import torch
from torch import _weights_only_unpickler as weights_only

_PATHS = (pathlib.Path, pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)


class NotAllowedError(ValueError):
    pass


def _member(kind: Any, name: str) -> Any:
    """In place of getattr, through which some releases of Python pickle an enum."""
    if not isinstance(kind, enum.EnumMeta):
        raise NotAllowedError("it names builtins.getattr")
    return kind.__members__[name]


def _by_package(things: Iterable[Any]) -> dict[tuple[str, str], Any]:
    """Not by module, because releases of Python and NumPy move their private ones."""
    table = {(it.__module__.partition(".")[0], it.__name__): it for it in things}
    return {**table, ("builtins", "getattr"): _member}


@functools.cache
def _plain_data() -> dict[tuple[str, str], Any]:
    bits = (np.random.MT19937, np.random.PCG64, np.random.Philox, np.random.SFC64)
    seeded = (np.random.default_rng, np.random.RandomState, np.random.SeedSequence, bits[0])
    samples: list[Any] = [np.zeros(0), np.float32(0), *(make(0) for make in seeded)]
    return _by_package(
        [
            *(bool, int, float, str, bytes, list, tuple, dict, frozenset, range, slice, object),
            *(collections.deque, collections.defaultdict, copyreg._reconstructor),  # type: ignore[attr-defined]
            *(argparse.Namespace, types.SimpleNamespace, *_PATHS, uuid.UUID, random.Random),
            *(datetime.date, datetime.time, datetime.datetime, datetime.timedelta),
            *(datetime.timezone, decimal.Decimal, fractions.Fraction),
            *(np.ndarray, np.dtype, np.random.SeedSequence, *bits),
            *(it.__reduce__()[0] for it in samples),
        ]
    )


def _own_name(module: str, name: str) -> str:
    """Podling's classes go by their package, because its releases move them between modules."""
    return f"podling:{name}" if module.partition(".")[0] == "podling" else f"{module}.{name}"


def _find(module: str, name: str, own: dict[str, Any], table: dict[tuple[str, str], Any]) -> Any:
    # Protocol 2, which torch.save writes, has the names of Python 2.
    module, name = NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name))
    for named in (own, weights_only._get_allowed_globals()):
        if f"{module}.{name}" in named:
            return named[f"{module}.{name}"]
    if found := own.get(_own_name(module, name)) or table.get((module.partition(".")[0], name)):
        return found
    raise NotAllowedError(f"it names {module}.{name}")


def load_records(data: bytes, classes: Iterable[Any]) -> Any:
    """Quickly, for what holds only these, paths and PyTorch's own types."""
    table = _by_package([*classes, *_PATHS])

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            return _find(module, name, {}, table)

    return Unpickler(io.BytesIO(data)).load()


class _ValueUnpickler(pickle._Unpickler):
    """Python's own, as the native one would let a file set the attributes of a class."""

    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    stack: list[Any]

    def __init__(self, file: io.BytesIO, allowed: dict[str, Any]) -> None:
        super().__init__(file, encoding="utf-8")
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        return _find(module, name, self._allowed, _plain_data())

    def _build(self) -> None:
        if isinstance(self.stack[-2], type | types.FunctionType):
            raise pickle.UnpicklingError(f"it would change {self.stack[-2].__qualname__}")
        pickle._Unpickler.load_build(self)  # type: ignore[attr-defined]

    dispatch[pickle.BUILD[0]] = _build


class Loader:
    """Loads plain data, what `add_safe_globals` was given, and the classes that it is shown."""

    def __init__(self) -> None:
        self._allowed = weights_only._get_user_allowed_globals()
        for declared in [it for it in self._allowed.values() if isinstance(it, type)]:
            self._allowed.setdefault(
                _own_name(declared.__module__, declared.__qualname__), declared
            )

    def allow_classes_in(self, value: Any, is_opaque: Callable[[Any], bool]) -> None:
        allowed = self._allowed

        class Finder(pickle.Pickler):
            def persistent_id(self, it: Any) -> int | None:
                if isinstance(it, type) and it is not type:
                    allowed[f"{it.__module__}.{it.__qualname__}"] = it
                    allowed[_own_name(it.__module__, it.__qualname__)] = it
                is_leaf = isinstance(it, type | types.FunctionType | torch.Tensor)
                return 0 if is_leaf or is_opaque(it) else None

        with contextlib.suppress(Exception):  # what cannot be pickled was not saved either
            Finder(io.BytesIO(), protocol=2).dump(value)

    def key(self, data: bytes) -> Any:
        return _ValueUnpickler(io.BytesIO(data), self._allowed).load()

    def value(self, data: memoryview) -> Any:
        """What torch.save wrote. Not by torch.load, which would hand TorchScript to its loader."""
        module = types.SimpleNamespace(Unpickler=_ValueUnpickler)
        with torch.serialization._open_zipfile_reader(io.BytesIO(data)) as archive:
            return torch.serialization._load(archive, "cpu", module, allowed=self._allowed)
