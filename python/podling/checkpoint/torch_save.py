"""Teaches torch.save and torch.load the device, and saves state so that plain PyTorch loads it."""

import os
import tempfile
from contextvars import ContextVar
from typing import IO, Any

import torch

from podling import _engine
from podling.job import job
from podling.runtime import ranks
from podling_host.base import atomic
from podling_host.storage import urls

# PyTorch's own devices have priorities below 30, and no two may be equal.
_PRIORITY = 120
# A remote file copies what it is given without releasing the GIL, which would stall training.
_SLICE_BYTES = 4 << 20

_tag_as_cpu = ContextVar("tag_as_cpu", default=False)


def _tag(storage: Any) -> str | None:
    if storage.device.type != "xla":
        return None
    return "cpu" if _tag_as_cpu.get() else str(storage.device)


def _restore(storage: Any, location: str) -> Any:
    return storage.to(device=location) if location.partition(":")[0] == "xla" else None


def register_device() -> None:
    torch.serialization.register_package(_PRIORITY, _tag, _restore)


def _save_as_cpu(data: Any, file: Any) -> None:
    # torch.save downloads one storage at a time, so the host never holds the whole model.
    token = _tag_as_cpu.set(True)
    try:
        torch.save(data, file)
    finally:
        _tag_as_cpu.reset(token)


class _Stream:
    """Keeps a file's error for later: torch.save would report it as "unexpected pos", and stop
    reading tensors that the other hosts are waiting to read with this one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: Exception | None = None

    def write(self, data: memoryview) -> None:
        try:
            for start in range(0, 0 if self.error else len(data), _SLICE_BYTES):
                self._file.write(data[start : start + _SLICE_BYTES])
        except Exception as error:
            self.error = error

    def flush(self) -> None:
        pass


def write(data: Any, file: IO[bytes]) -> None:
    stream = _Stream(file)
    _save_as_cpu(data, stream)
    if stream.error:
        raise stream.error


def _save_to_url(data: Any, url: str) -> None:
    if not ranks.is_spmd() or job.process().count == 1:
        return urls.write_with(url, lambda file: write(data, file))
    # The hosts read sharded tensors together, so a retry by one must not read them again.
    with tempfile.TemporaryFile() as file:  # which has no name for a kill to leave behind
        write(data, file)
        file.flush()
        urls.upload(f"/proc/self/fd/{file.fileno()}", url)


def save(data: Any, file_or_path: str | os.PathLike[str] | IO[bytes]) -> None:
    """Write `data` with its xla tensors as CPU tensors. A failure leaves an older file whole."""
    _engine.flush()
    if not isinstance(file_or_path, str | os.PathLike):
        return _save_as_cpu(data, file_or_path)
    if job.current().takes_over_save(file_or_path, data):
        return
    url = urls.normalize(file_or_path)
    if not urls.is_local(url):
        return _save_to_url(data, url)
    with atomic.write_through(url if "://" in str(file_or_path) else file_or_path) as file:
        write(data, file)


def stand_by(data: Any) -> None:
    """What the ranks that do not write do meanwhile."""
    if ranks.is_spmd():
        save(data, os.devnull)  # all processes read a sharded tensor together
    else:
        _engine.flush()
