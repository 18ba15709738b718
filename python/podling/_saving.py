"""Teaches torch.save and torch.load the device, and saves state so that plain PyTorch loads it."""

import os
import secrets
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

import torch

from podling import _engine

# PyTorch's own devices have priorities below 30, and no two may be equal.
_PRIORITY = 120

_tag_as_cpu = ContextVar("tag_as_cpu", default=False)


def _tag(storage: Any) -> str | None:
    if storage.device.type != "xla":
        return None
    return "cpu" if _tag_as_cpu.get() else str(storage.device)


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=location) if location.partition(":")[0] == "xla" else None


def register_device() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)


def _write(data: Any, file: IO[bytes]) -> None:
    # torch.save downloads one storage at a time, so the host never holds the whole model.
    token = _tag_as_cpu.set(True)
    try:
        torch.save(data, file)
    finally:
        _tag_as_cpu.reset(token)


def save(data: Any, file_or_path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write `data` with its xla tensors as CPU tensors. A failure leaves an older file whole."""
    _engine.flush()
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
