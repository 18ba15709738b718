"""Mends the storage methods that refuse xla, or would take its addresses for memory."""

import functools
import numbers
from collections.abc import Callable
from multiprocessing import reduction
from typing import Any, NoReturn

import torch
from torch import UntypedStorage
from torch.multiprocessing.reductions import reduce_storage

from podling import _engine
from podling.integrations.import_hooks import patch, wrap


def as_bytes(storage: UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@patch("torch.storage", "UntypedStorage.__new__")
def _new(original: Any, cls: type, *arguments: Any, **keywords: Any) -> UntypedStorage:
    device = keywords.get("device")
    if not isinstance(device, str | torch.device) or torch.device(device).type != "xla":
        return original(cls, *arguments, **keywords)
    (contents,) = arguments or (0,)
    make = torch.empty if isinstance(contents, numbers.Integral) else torch.tensor
    return make(contents, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    if size >= storage.nbytes():
        as_bytes(storage).resize_(size)
        return storage
    kept = torch.empty(size, dtype=torch.uint8, device=storage.device)
    kept.copy_(as_bytes(storage)[:size])
    _engine.swap_storages(as_bytes(storage), kept)
    return storage


def _write_file(storage: UntypedStorage, *arguments: Any) -> None:
    storage.cpu()._write_file(*arguments)


def _set_from_file(storage: UntypedStorage, *arguments: Any) -> UntypedStorage:
    return storage.copy_(UntypedStorage(storage.nbytes())._set_from_file(*arguments))


def _byteswap(storage: UntypedStorage, element_size: int) -> None:
    host = storage.cpu()
    host._byteswap(element_size)
    storage.copy_(host)


def _refuse_sharing(storage: UntypedStorage) -> NoReturn:
    raise RuntimeError("an xla storage cannot be put in shared memory. Call cpu() first.")


_METHODS: dict[str, Callable[..., Any]] = {
    "resize_": _resize,
    "_write_file": _write_file,
    "_set_from_file": _set_from_file,
    "_byteswap": _byteswap,
    "_share_fd_cpu_": _refuse_sharing,
    "_share_filename_cpu_": _refuse_sharing,
}


def _dispatch(for_xla: Any, original: Any, storage: UntypedStorage, *args: Any, **kw: Any) -> Any:
    return (for_xla if storage.device.type == "xla" else original)(storage, *args, **kw)


def _reduce_for_process(storage: UntypedStorage) -> Any:
    # Another process cannot map device memory, so it gets a copy.
    if storage.device.type == "xla":
        return torch._utils._to, (storage.cpu(), storage.device)
    return reduce_storage(storage)


@patch("torch", "Tensor.__dlpack__")
def _refuse_dlpack(original: Callable[..., Any], tensor: torch.Tensor, **keywords: Any) -> Any:
    # For xla tensors, PyTorch's own imports a module of torch_xla that only served GPUs.
    if tensor.device.type == "xla":
        raise BufferError("an xla tensor cannot be exported through DLPack. Call cpu() first.")
    return original(tensor, **keywords)


for _name, _for_xla in _METHODS.items():
    wrap(UntypedStorage, _name, functools.partial(_dispatch, _for_xla))
reduction.register(UntypedStorage, _reduce_for_process)
