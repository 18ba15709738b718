"""Objects whose state lies in C, where no dict shows it."""

import ctypes
import functools
import io
import logging
import pickle
import random
import threading
from collections.abc import Callable
from types import BuiltinFunctionType
from typing import Any

import numpy as np
import torch

_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

# Their state in C never changes, or never decides a result.
_STATELESS_MODULES = {
    *("re", "datetime", "decimal", "zoneinfo", "time", "typing", "_typing", "types", "_thread"),
    *("_abc", "_struct", "torch", "podling", "podling_host", "pybind11_builtins"),
}
_STATELESS_NAMES = {
    *("object", "int", "float", "complex", "str", "bytes", "range", "code", "ellipsis", "Token"),
    *("NotImplementedType", "PyCapsule", "instancemethod", "_lru_list_elem", "_tuplegetter"),
    *("method_descriptor", "wrapper_descriptor", "classmethod_descriptor", "getset_descriptor"),
    *("member_descriptor", "cython_function_or_method", "_ArrayFunctionDispatcher"),
}
_UNREAD = (logging.Logger, logging.Handler, threading.Condition, threading.Thread)


def is_mutable(kind: type) -> bool:
    """Whether attributes can be set on the class."""
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE


def _is_native(kind: type) -> bool:
    new = vars(kind).get("__new__")
    return not is_mutable(kind) or (isinstance(new, BuiltinFunctionType) and new.__self__ is kind)


@functools.lru_cache(4096)
def is_stateless(kind: type) -> bool:
    """Whether an instance has no state beside its attributes."""
    if kind in (torch._C.ScriptModule, torch._C.ScriptMethod):
        return False
    for base in kind.__mro__:
        library = str(base.__module__).partition(".")[0]
        if _is_native(base):
            return "__next__" not in vars(base) and (
                library in _STATELESS_MODULES
                or base.__name__ in _STATELESS_NAMES
                or issubclass(base, np.generic | np.dtype | np.ufunc | BaseException)
            )
        if base.__base__ and base.__base__.__name__ == "pybind11_object":
            return library in _STATELESS_MODULES
    return False


def is_irrelevant(item: Any) -> bool:
    """Logs, locks, and the global generators, of which only a draw counts."""
    if issubclass(type(item), io.IOBase):
        return bool(item.closed or item.writable())
    return issubclass(type(item), _UNREAD) or item is random._inst or item is np.random.mtrand._rand  # type: ignore[attr-defined]


def _elements(x: torch.Tensor) -> tuple[Any, ...]:
    storage = x.untyped_storage()  # numpy() would forbid resizing it
    elements = storage.data_ptr() and ctypes.string_at(storage.data_ptr(), storage.nbytes())
    return tuple(x.shape), x.stride(), x.storage_offset(), x.dtype, elements


def state_of(item: Any) -> tuple[Callable[[], Any], int] | None:
    """A function that gives all of its state, and about how many bytes that copies."""
    kind = type(item)
    if issubclass(kind, torch.Tensor) and item.layout == torch.strided:
        # A write through NumPy or `data` leaves its version as it was.
        return functools.partial(_elements, item), item.untyped_storage().nbytes()
    if issubclass(kind, np.ndarray) and not item.dtype.hasobject:
        return lambda: (item.shape, item.dtype, item.tobytes()), item.nbytes
    if issubclass(kind, bytearray | memoryview):
        return functools.partial(bytes, item), memoryview(item).nbytes
    if issubclass(kind, torch.Generator):
        return lambda: item.get_state().numpy().tobytes(), 0
    if issubclass(kind, random.Random):
        return item.getstate, 0
    if issubclass(kind, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return functools.partial(pickle.dumps, item), 0
    return None
