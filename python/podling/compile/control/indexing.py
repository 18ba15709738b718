"""`x[i]` with a 0-d tensor, which PyTorch would read on the host, as a gather or a scatter."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from podling import _engine
from podling.compile.control.errors import untraceable
from podling.runtime.devices import is_xla


def _is_position(entry: Any) -> bool:
    return is_xla(entry) and entry.dim() == 0 and entry.dtype in (torch.int32, torch.int64)


class IndexOnDevice(TorchFunctionMode):
    def __init__(self, tracer: _engine.Tracer) -> None:
        super().__init__()
        self._tracer = tracer
        # What PyTorch would have given as views, with the values that they had.
        self._copies: dict[int, tuple[Tensor, int]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        indexes = func in (Tensor.__getitem__, Tensor.__setitem__)
        if not indexes or _engine.Tracer.innermost() is not self._tracer:
            return func(*args, **(kwargs or {}))
        x, index, *value = args
        entries = index if isinstance(index, tuple) else (index,)
        others = [it for it in entries if not _is_position(it)]
        is_basic = all(it is None or it is ... or isinstance(it, int | slice) for it in others)
        if len(others) == len(entries) or not is_basic:
            return func(*args)

        def shape_with(position: Any) -> torch.Size:
            plain = tuple(position if _is_position(it) else it for it in entries)
            return torch.empty(x.shape, device="meta")[plain].shape

        listed = tuple(it.reshape(1) if _is_position(it) else it for it in entries)
        if not value:
            copy = x[listed].reshape(shape_with(0)).clone()
            if copy.numel():
                self._copies[id(copy)] = copy, self._tracer.result(copy)
            return copy
        self._copies.pop(id(value[0]), None)  # as in x[i] += 1
        if isinstance(value[0], Tensor):
            value = [value[0].to(x.dtype).expand(shape_with(0)).reshape(shape_with([0]))]
        return func(x, listed, *value)

    def __exit__(self, kind: Any, *details: Any) -> None:
        super().__exit__(kind, *details)
        if not kind and any(self._tracer.result(x) != ref for x, ref in self._copies.values()):
            raise untraceable("it changes x[i] in place, where i is a tensor. Assign to x[i]")
