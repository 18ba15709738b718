"""A file for each xla tensor beside one for the rest, as torch_xla.utils.serialization has it."""

import contextlib
import fcntl
import functools
import hashlib
import io
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from podling import _engine
from podling.checkpoint import torch_save
from podling.distributed import batches
from podling.distributed.batches import TensorReference
from podling.job import job
from podling.runtime import ranks
from podling.runtime.devices import is_xla
from podling_host.storage import urls

_TENSOR_FILE = re.compile(r"tensor_([0-9]+)\.pt")
# Says that a save is complete: its first tensor's number, and the digest of its main file.
_RECEIPT = re.compile(r"saved_([0-9]+)_([0-9a-f]+)")
# Among several writers, a tensor's number is made of its writer's, its save's and its own.
_PER_WRITER, _PER_SAVE = 10**15, 10**6


def _tensor_url(url: str, number: int) -> str:
    return f"{url}.tensors/tensor_{number}.pt"


def _numbered_files(url: str) -> dict[str, int]:
    names = urls.children(f"{url}.tensors")
    found = (_TENSOR_FILE.fullmatch(name) or _RECEIPT.fullmatch(name) for name in names)
    return {it[0]: int(it[1]) for it in found if it}


def _remove(url: str, names: Iterable[str]) -> None:
    for name in sorted(names, reverse=True):  # receipts last
        urls.remove(f"{url}.tensors/{name}")


def _with_references(data: Any, store: Callable[[torch.Tensor], int]) -> bytes:
    references: dict[tuple[Any, ...], TensorReference] = {}

    def refer(tensor: Any, _: Any) -> Any:
        if not is_xla(tensor):
            return tensor
        if (view := batches.view_of(tensor)) not in references:
            references[view] = TensorReference(store(tensor.detach().cpu()))
        return references[view]

    file = io.BytesIO()
    torch_save.write(batches.map_tensors(data, refer), file)
    return file.getvalue()


def _write(data: Any, url: str, first: int) -> bytes:
    """The tensors, numbered from `first`, and then the main file, whose bytes it returns."""
    for folder in (os.path.dirname(url), f"{url}.tensors") if urls.is_local(url) else ():
        urls.remove_partial_files(folder)
    written: list[int] = []

    def store(tensor: torch.Tensor) -> int:
        number = first + len(written)
        urls.write_with(_tensor_url(url, number), lambda file: torch_save.write(tensor, file))
        written.append(number)
        return number

    try:
        rest = _with_references(data, store)
    except BaseException:
        with contextlib.suppress(OSError):
            _remove(url, (f"tensor_{number}.pt" for number in written))
        raise
    urls.write(url, rest)
    return rest


@contextlib.contextmanager
def _turn(url: str) -> Iterator[None]:
    """For unrelated processes that save to one path."""
    with contextlib.ExitStack() as stack:
        # A bucket has no locks, and nor have some network disks.
        with contextlib.suppress(OSError):
            if urls.is_local(url):
                os.makedirs(f"{url}.tensors", exist_ok=True)
                stack.callback(os.close, folder := os.open(f"{url}.tensors", os.O_RDONLY))
                fcntl.flock(folder, fcntl.LOCK_EX)
                stack.callback(fcntl.flock, folder, fcntl.LOCK_UN)  # a fork may share it
        yield


def _save_alone(data: Any, url: str) -> None:
    with _turn(url):
        older = _numbered_files(url)
        _write(data, url, max((it for it in older.values() if it < _PER_WRITER), default=-1) + 1)
        _remove(url, older)


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _save_among(data: Any, url: str, writer: int, count: int) -> None:
    """Writers that may share a disk cannot take turns, as under SPMD they read tensors together.
    So each has numbers of its own, and removes only what no main file can name again."""
    first = (writer + 1) * _PER_WRITER + secrets.randbelow(_PER_WRITER // _PER_SAVE) * _PER_SAVE
    urls.write(f"{url}.tensors/saved_{first}_{_digest(_write(data, url, first))}", b"")
    found = _numbered_files(url)
    current = _digest(urls.read(url))  # after the listing, so no older than any receipt in it
    receipts = filter(None, map(_RECEIPT.fullmatch, found))
    replaced = {int(it[1]) for it in receipts if it[2] != current}

    def is_unused(number: int) -> bool:
        save, owner = number - number % _PER_SAVE, number // _PER_WRITER - 1
        is_of_another = owner != writer and 0 <= owner < count
        return save in replaced or not (save == first or is_of_another)

    _remove(url, (name for name, number in found.items() if is_unused(number)))


def save(data: Any, path: urls.Url, master_only: bool = True, global_master: bool = False) -> None:
    """The host holds one tensor at a time. An older save stays whole until this one is.
    All hosts share a URL, so there the master is the job's."""
    url = urls.normalize(path)
    if job.current().takes_over_save(url):
        return
    _engine.flush()
    is_per_host, process = urls.is_local(url) and not global_master, job.process()
    if master_only and not ranks.is_master_ordinal(is_per_host):
        if ranks.is_spmd():  # all processes read a sharded tensor together
            _with_references(data, lambda _: 0)
        return
    writer, count = process.rank, process.count
    if ranks.replicated():
        writer, count = ranks.global_ordinal(), ranks.world_size()
    if count == 1 or (master_only and (not is_per_host or process.local_count == process.count)):
        _save_alone(data, url)
    else:
        _save_among(data, url, writer, count)


def load(path: urls.Url) -> Any:
    """With tensors on the CPU. It also opens what `xm.save` wrote. As in `torch.load`, classes of
    your own need `torch.serialization.add_safe_globals`."""
    url = urls.normalize(path)
    torch.serialization.add_safe_globals([TensorReference])

    def read(where: str) -> Any:
        file = where if urls.is_local(where) else io.BytesIO(urls.read(where))
        try:
            return torch.load(file, "cpu")
        except (RuntimeError, EOFError) as error:
            raise OSError(f"{where} is corrupt, or no file of torch.save: {error}") from error

    def with_tensors(rest: Any) -> Any:
        tensor = functools.cache(lambda number: read(_tensor_url(url, number)))
        return batches.map_tensors(
            rest, lambda it, _: tensor(it.tid) if isinstance(it, TensorReference) else it
        )

    while True:
        before = urls.details(url)
        try:
            return with_tensors(read(url))
        except FileNotFoundError:
            if urls.details(url) == before:  # else a slower host has replaced it meanwhile
                raise
