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


def _as_bytes(storage: UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _new(cls: type[UntypedStorage], *arguments: Any, **keywords: Any) -> UntypedStorage:
    device = keywords.get("device")
    if not isinstance(device, str | torch.device) or torch.device(device).type != "xla":
        return torch._C.StorageBase.__new__(cls, *arguments, **keywords)
    (contents,) = arguments or (0,)
    make = torch.empty if isinstance(contents, numbers.Integral) else torch.tensor
    return make(contents, dtype=torch.uint8, device=device).untyped_storage()


def _resize(storage: UntypedStorage, size: int) -> UntypedStorage:
    if size >= storage.nbytes():
        _as_bytes(storage).resize_(size)
        return storage
    kept = torch.empty(size, dtype=torch.uint8, device=storage.device)
    kept.copy_(_as_bytes(storage)[:size])
    _engine.swap_storages(_as_bytes(storage), kept)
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


def _override(name: str, for_xla: Callable[..., Any]) -> None:
    original = getattr(UntypedStorage, name)

    @functools.wraps(original)
    def method(storage: UntypedStorage, *arguments: Any, **keywords: Any) -> Any:
        chosen = for_xla if storage.device.type == "xla" else original
        return chosen(storage, *arguments, **keywords)

    setattr(UntypedStorage, name, method)


def _reduce_for_process(storage: UntypedStorage) -> Any:
    # Another process cannot map device memory, so it gets a copy.
    if storage.device.type == "xla":
        return torch._utils._to, (storage.cpu(), storage.device)
    return reduce_storage(storage)


def _refuse_dlpack() -> None:
    # For xla tensors, PyTorch's own imports a module of torch_xla that only served GPUs.
    export = torch.Tensor.__dlpack__

    @functools.wraps(export)
    def method(tensor: torch.Tensor, **keywords: Any) -> Any:
        if tensor.device.type == "xla":
            raise BufferError("an xla tensor cannot be exported through DLPack. Call cpu() first.")
        return export(tensor, **keywords)

    torch.Tensor.__dlpack__ = method  # type: ignore[assignment]


def patch() -> None:
    _refuse_dlpack()
    UntypedStorage.__new__ = staticmethod(_new)  # type: ignore[assignment]
    for name, for_xla in _METHODS.items():
        _override(name, for_xla)
    reduction.register(UntypedStorage, _reduce_for_process)
