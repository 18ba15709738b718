"""Short stand-ins for entries, by which ranks learn whether they hold the same."""

import io
import pickle
import zlib
from collections.abc import Mapping
from typing import Any

import torch

from podling import _engine
from podling.checkpoint import shards, torch_save
from podling.runtime.devices import is_xla

_SMALL_BYTES = 1 << 20  # quicker to download than to compile a program for
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def _on_host(tensor: torch.Tensor) -> int:
    if not shards.is_plain(tensor) or tensor.is_quantized:
        torch_save.write(tensor, file := io.BytesIO())
        return zlib.crc32(file.getbuffer())
    dense = tensor.detach().cpu().resolve_conj().resolve_neg()
    flat = dense.clone(memory_format=torch.contiguous_format).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data)


def _suits_device(tensor: torch.Tensor) -> bool:
    has_words = tensor.is_floating_point() and tensor.element_size() in _WORDS
    return is_xla(tensor) and has_words and tensor.nbytes >= _SMALL_BYTES and tensor.numel() < 2**31


def _on_device(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of a hash of each element's bits and place. A plain sum would miss two changes of
    sign, or a swap."""
    places = torch.arange(tensor.numel(), dtype=torch.int32, device=tensor.device)
    words = tensor.detach().view(_WORDS[tensor.element_size()]).to(torch.int32)
    mixed = words + places.view(tensor.shape) * 0x61C88647
    for multiplier in (0x7FEB352D, 0x2C1B3C6D):
        mixed = (mixed ^ ((mixed >> 16) & 0xFFFF)) * multiplier
    return (mixed ^ ((mixed >> 16) & 0xFFFF)).sum(dtype=torch.int32)


class _Canonical(pickle.Pickler):
    """Equal values give equal bytes, whatever the order of their sets and the sharing of text."""

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):
            return [type(value) is set, *sorted(map(_of_value, value))]
        if torch.is_tensor(value):
            return [str(value.dtype), *value.shape, _on_host(value)]
        return zlib.crc32(value.encode(errors="surrogatepass")) if type(value) is str else None


def _of_value(value: Any) -> int:
    _Canonical(file := io.BytesIO(), protocol=4).dump(value)
    return zlib.crc32(file.getbuffer())


def of_entries(entries: Mapping[str, Any], may_run_programs: bool) -> dict[str, Any]:
    """Large tensors stay on the device, so that a replica downloads only what it writes."""
    sums = {}
    for name, value in entries.items():
        if may_run_programs and torch.is_tensor(value) and _suits_device(value):
            sums[name] = _on_device(value)
            _engine.flush()  # a small program for each shape compiles sooner than one for all
    return {
        name: (str(it.dtype), *it.shape, sums[name].item()) if name in sums else _of_value(it)
        for name, it in entries.items()
    }
