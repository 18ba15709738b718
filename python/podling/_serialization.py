"""A file for each xla tensor beside one for the rest, as torch_xla.utils.serialization has it."""

import contextlib
import functools
import io
import re
from collections.abc import Callable
from typing import Any

import torch

from podling import _batches, _engine, _ranks, _saving, _urls
from podling._batches import TensorReference
from podling._devices import is_xla

_TENSOR_FILE = re.compile(r"tensor_([0-9]+)\.pt")


def _tensor_url(url: str, number: int) -> str:
    return f"{url}.tensors/tensor_{number}.pt"


def _remove_tensors(url: str, numbers: list[int]) -> None:
    for number in numbers:
        _urls.remove(_tensor_url(url, number))


def _with_references(data: Any, store: Callable[[torch.Tensor], int]) -> bytes:
    references: dict[tuple[Any, ...], TensorReference] = {}

    def refer(tensor: Any, _: Any) -> Any:
        if not is_xla(tensor):
            return tensor
        if (view := _batches.view_of(tensor)) not in references:
            references[view] = TensorReference(store(tensor.detach().cpu()))
        return references[view]

    file = io.BytesIO()
    _saving.write(_batches.map_tensors(data, refer), file)
    return file.getvalue()


def save(data: Any, path: _urls.Url, master_only: bool = True, global_master: bool = False) -> None:
    """The host holds one tensor at a time. An older save stays whole until this one is.
    All hosts share a URL, so there the master is the job's."""
    url = _urls.normalize(path)
    _engine.flush()
    if master_only and not _ranks.is_master_ordinal(_urls.is_local(url) and not global_master):
        if _ranks.is_spmd():  # all processes read a sharded tensor together
            _with_references(data, lambda _: 0)
        return
    names = _urls.children(f"{url}.tensors")
    older = [int(found[1]) for name in names if (found := _TENSOR_FILE.fullmatch(name))]
    first = max(older, default=-1) + 1
    written: list[int] = []

    def store(tensor: torch.Tensor) -> int:
        number = first + len(written)
        _urls.write_with(_tensor_url(url, number), lambda file: _saving.write(tensor, file))
        written.append(number)
        return number

    try:
        rest = _with_references(data, store)
    except BaseException:
        with contextlib.suppress(OSError):
            _remove_tensors(url, written)
        raise
    _urls.write(url, rest)
    _remove_tensors(url, older)


def load(path: _urls.Url) -> Any:
    """With tensors on the CPU. It also opens what `xm.save` wrote. As in `torch.load`, classes of
    your own need `torch.serialization.add_safe_globals`."""
    url = _urls.normalize(path)
    torch.serialization.add_safe_globals([TensorReference])

    def read(where: str) -> Any:
        file = where if _urls.is_local(where) else io.BytesIO(_urls.read(where))
        try:
            return torch.load(file, "cpu")
        except (RuntimeError, EOFError) as error:
            raise OSError(f"{where} is corrupt, or no file of torch.save: {error}") from error

    tensor = functools.cache(lambda number: read(_tensor_url(url, number)))
    return _batches.map_tensors(
        read(url), lambda it, _: tensor(it.tid) if isinstance(it, TensorReference) else it
    )
