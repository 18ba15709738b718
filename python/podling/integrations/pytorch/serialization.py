"""Copies and files keep what xla tensors share, and a failed step truncates no file.

PyTorch takes xla tensors to have no storage, and would copy or save each by itself.
"""

import contextlib
import copy
import copyreg
import functools
import os
import pickle
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from podling import _engine
from podling.integrations.import_hooks import on_import, patch
from podling.integrations.pytorch.storage import as_bytes

# Before that of the tagger which names the device, as the first to answer is the last to be asked.
_PRIORITY = 119

# Within torch.save, the types of the errors that its tensors have raised.
_failures: ContextVar[list[type] | None] = ContextVar("failures", default=None)


def _is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it is of a subclass that has no elements of its own."""
    if type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        return False
    return isinstance(tensor, FakeTensor | FunctionalTensor) or tensor.data_ptr() == 0


@patch("torch", "Tensor.__deepcopy__")
def _deepcopy(original: Callable[..., Any], tensor: Any, memo: dict[int, Any]) -> Any:
    is_plain = not torch.overrides.has_torch_function_unary(tensor) and tensor.is_xla
    if not is_plain or _is_wrapper(tensor) or not tensor.is_leaf or id(tensor) in memo:
        return original(tensor, memo)
    with torch.no_grad():
        twin = tensor.new_empty(())
        if type(twin) is not type(tensor):
            return original(tensor, memo)
        storage = tensor._typed_storage()._deepcopy(memo)
        twin.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        twin = twin.conj_physical() if tensor.is_conj() else twin
        twin = twin.neg() if tensor.is_neg() else twin
    memo[id(tensor)] = twin.requires_grad_(tensor.requires_grad)
    tensor._clear_non_serializable_cached_data()
    for name in ("grad", "__dict__", *copyreg._slotnames(type(tensor))):  # type: ignore[attr-defined]
        if hasattr(tensor, name):
            setattr(twin, name, copy.deepcopy(getattr(tensor, name), memo))
    return twin


def _keep_sharded_tensor_copyable(module: Any) -> None:
    # If it was imported first, it knows the method only as it was before the patch.
    method: Any = torch.Tensor.__deepcopy__
    module._SHARDED_OPS.setdefault(method, module._SHARDED_OPS.get(method.__wrapped__))


@patch("torch", "Tensor._reduce_ex_internal")
def _reduce(original: Callable[..., Any], tensor: Any, protocol: int) -> Any:
    """What PyTorch gives for a CUDA tensor, so that it opens the file without Podling."""
    if tensor.device.type != "xla":
        return original(tensor, protocol)
    torch.utils.hooks.warn_if_has_hooks(tensor)
    size, stride, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    is_untyped = tensor.dtype in torch.storage._new_dtypes()
    options = torch.serialization._serialization_tls
    is_hole = isinstance(tensor, FakeTensor) and options.materialize_fake_tensors
    if _is_wrapper(tensor) and not is_hole:
        form = tensor.dtype, size, stride, offset, tensor.layout, tensor.device
        return torch._utils._rebuild_wrapper_subclass, (type(tensor), *form, tensor.requires_grad)
    storage = tensor.untyped_storage() if is_untyped else tensor._typed_storage()
    if is_hole:
        storage._fake_device = tensor.device
    arguments: list[Any] = [storage, offset, size, stride, tensor.requires_grad, OrderedDict()]
    arguments += [tensor.dtype] if is_untyped else []
    arguments += [bits] if (bits := torch._utils.get_tensor_metadata(tensor)) else []
    rebuild = torch._utils._rebuild_tensor_v3 if is_untyped else torch._utils._rebuild_tensor_v2
    return rebuild, tuple(arguments)


def _require_value(storage: Any) -> None:
    """A tagger that names no device. torch.save calls it for each storage while it pickles."""
    try:
        if storage.device.type == "xla":
            _engine.require_value(as_bytes(storage))
    except (IndexError, RuntimeError) as error:
        if (failures := _failures.get()) is not None:
            failures.append(type(error))
        raise


class _LazyWriter(contextlib.ExitStack):
    """Opens the archive for its first record, which comes when all has been pickled."""

    def __init__(self, open_archive: Callable[[], Any]) -> None:
        super().__init__()
        self._open_archive, self._archive = open_archive, None

    def __getattr__(self, name: str) -> Any:
        self._archive = self._archive or self.enter_context(self._open_archive())
        return getattr(self._archive, name)


@patch("torch.serialization", "_open_zipfile_writer")
def _open_lazily(original: Callable[[Any], Any], f: Any) -> Any:
    return original(f) if _failures.get() is None else _LazyWriter(functools.partial(original, f))


def _require_values(obj: Any, pickle_module: Any) -> None:
    class Checker(pickle_module.Pickler):
        def persistent_id(self, it: Any) -> int | None:
            if not torch.is_storage(it):
                return None
            _require_value(getattr(it, "_untyped_storage", it))
            return 0

    with open(os.devnull, "wb") as nowhere:
        Checker(nowhere, pickle.HIGHEST_PROTOCOL).dump(obj)


@patch("torch.serialization", "save")
def save(
    original: Any, obj: Any, f: Any, pickle_module: Any = pickle, *args: Any, **options: Any
) -> None:
    """torch.save would truncate its file before it reads a tensor, which may raise a failure."""
    if not _engine.started():
        return original(obj, f, pickle_module, *args, **options)

    def write() -> None:
        # The format from before PyTorch 1.6 writes while it pickles, so it needs a pass before.
        if not options.get("_use_new_zipfile_serialization", all(args[1:2])):
            _require_values(obj, pickle_module)
        original(obj, f, pickle_module, *args, **options)

    token = _failures.set([])
    try:
        write()
    except (IndexError, RuntimeError):
        # The caller has truncated an open file already, and the step has been undone.
        if _failures.get() and hasattr(f, "write"):
            with contextlib.suppress(IndexError, RuntimeError):  # a tensor is left with no value
                write()
        raise
    finally:
        _failures.reset(token)


torch.serialization.register_package(_PRIORITY, _require_value, lambda *_: None)
on_import("torch.distributed._shard.sharded_tensor", _keep_sharded_tensor_copyable)
