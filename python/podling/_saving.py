"""Saves state so that plain PyTorch loads it."""

import os
import pickle
import secrets
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import torch

from podling import _engine


class _CpuCopies:
    """CPU copies of xla tensors. Those of tensors that share a storage share one too."""

    def __init__(self) -> None:
        self._storages: dict[torch.UntypedStorage, torch.UntypedStorage] = {}

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        plain = tensor.detach().resolve_conj().resolve_neg()
        storage = plain.untyped_storage()
        if storage not in self._storages:
            whole = plain.as_strided((storage.nbytes() // plain.itemsize,), (1,), 0)
            self._storages[storage] = whole.cpu().untyped_storage()
        copy = torch.empty(0, dtype=plain.dtype, device="cpu")
        copy.set_(self._storages[storage], plain.storage_offset(), plain.shape, plain.stride())
        return copy.requires_grad_(tensor.requires_grad)


def _write(data: Any, file: IO[bytes]) -> None:
    copies = _CpuCopies()

    # The pickler meets every tensor, whatever object holds it. A Parameter reduces to its data.
    class Pickler(pickle.Pickler):
        def reducer_override(self, item: Any) -> Any:
            if type(item) is torch.Tensor and item.is_xla:
                return copies.of(item).__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)
            return NotImplemented

    torch.save(data, file, pickle_module=SimpleNamespace(Pickler=Pickler, __name__=__name__))


def save(data: Any, file_or_path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write `data` with its xla tensors as CPU tensors. A failure leaves an older file whole."""
    _engine.sync()
    if not isinstance(file_or_path, str | os.PathLike):
        _write(data, file_or_path)
        return
    path = Path(file_or_path).resolve()
    if path.exists() and not path.is_file():
        with path.open("wb") as file:  # a pipe or a device, which must not be replaced
            _write(data, file)
        return
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("wb") as file:
            _write(data, file)
        if path.exists():
            partial.chmod(path.stat().st_mode)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
