"""The state at a step that saved nothing, kept cheaply enough to take at every step.

What is small is copied. The rest is only watched, so a snapshot serves until the loop changes it.
"""

import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset, Sampler

from podling.checkpoint import shards
from podling.checkpoint.structure import is_stateful
from podling.runtime.rng import RandomState

_IMMUTABLE = {type(None), bool, int, float, str, bytes}
# They move on between epochs, and their state_dict() is quick and reads no device. Another's might.
_POSITIONS: tuple[type[Any], ...] = (LRScheduler, RandomState, Dataset, Sampler, DataLoader)
_MOST_ITEMS = 4096
_MOST_ATTRIBUTE_ITEMS = 64
_MOST_BYTES = 1 << 20


class _Groups:
    """An optimizer, with the learning rates that it had."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = [dict(group) for group in optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        state = self._optimizer.state_dict()
        for group, earlier in zip(state["param_groups"], self._groups, strict=True):
            group.update({key: earlier[key] for key in group.keys() & earlier.keys() - {"params"}})
        return state

    load_state_dict = None  # which makes it an object with a state


def _parts(value: Any, depth: int) -> Iterator[Any]:
    """The tensors and numbers in it, and in the attributes of objects down to `depth`."""
    if type(value) in _IMMUTABLE or isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, torch.nn.Module):
        for module in value.modules():
            yield from module._parameters.values()
            yield from module._buffers.values()
    elif isinstance(value, torch.optim.Optimizer):
        for state in value.state.values():
            yield from (it for it in state.values() if isinstance(it, torch.Tensor))
    elif isinstance(value, Mapping | list | tuple):
        yield len(value)
        items = value.values() if isinstance(value, Mapping) else value
        if len(value) <= _MOST_ATTRIBUTE_ITEMS or torch.is_tensor(next(iter(items))):
            for item in items:
                yield from _parts(item, depth)
    else:
        yield id(value)
        for item in getattr(value, "__dict__", {}).values() if depth else ():
            yield from _parts(item, depth - 1)


def _version(part: Any) -> Any:
    if not isinstance(part, torch.Tensor):
        return part
    return id(part), 0 if part.is_inference() else part._version


def _local_bytes(tensor: torch.Tensor) -> list[bytes]:
    parts = (it.download() for it in shards.split({"": tensor}, flushes=False)[""])
    return [it.contiguous().view(-1).view(torch.uint8).numpy().tobytes() for it in parts]


class Snapshot:
    def __init__(self, step: int, state: Mapping[Any, Any]) -> None:
        self.step = step
        self._watched: list[Any] = []
        self._probes: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._parts: list[Any] = []  # held, so that no other object gets one of their ids
        self.state = {}
        for key, value in state.items():
            start = len(self._watched)
            self.state[key] = self._copy(value)
            parts = [part for it in self._watched[start:] for part in _parts(it, 2)]
            self._parts += parts
            if not torch.is_tensor(value):
                self._add_probe(parts)
        if any(map(shards.is_dtensor, self._parts)):
            # The state_dict() of `fully_shard` swaps the weights, which the loop may be using.
            raise RuntimeError("DTensors are saved only by the loop")
        if not self._probes:
            self._add_probe(self._parts)
        self._versions = list(map(_version, self._parts))

    def _copy(self, value: Any) -> Any:
        if type(value) in _IMMUTABLE:
            return value
        if is_stateful(value):
            if isinstance(value, _POSITIONS):
                return self._copy(value.state_dict())
            self._watched.append(value)
            return _Groups(value) if isinstance(value, torch.optim.Optimizer) else value
        if isinstance(value, Mapping | list) and len(value) <= _MOST_ITEMS:
            if isinstance(value, list):
                return [self._copy(part) for part in value]
            return {key: self._copy(part) for key, part in value.items()}
        if not isinstance(value, torch.Tensor) and sys.getsizeof(value) <= _MOST_BYTES:
            value = copy.copy(value)
        self._watched.append(value)
        return value

    def _add_probe(self, parts: list[Any]) -> None:
        """A write through `.data`, which is how averaged weights are swapped in for an evaluation,
        leaves a tensor's version as it was. It changes all weights, so one stands for them."""
        small = (it for it in parts if shards.is_plain(it) and 0 < it.nbytes <= _MOST_BYTES)
        first = None
        for tensor in (it for it in small if it.is_floating_point() and it.dim()):
            if first is None or tensor.requires_grad:
                first = tensor
            if tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter):
                break
        if first is not None and not first._is_view():
            self._probes.append((first, first.detach().clone()))

    def require_unchanged(self) -> None:
        versions = [_version(part) for it in self._watched for part in _parts(it, 2)]
        if versions != self._versions or any(
            _local_bytes(now) != _local_bytes(then) for now, then in self._probes
        ):
            raise RuntimeError(f"the state has changed since step {self.step}")
