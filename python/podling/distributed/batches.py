"""Moves the tensors of any nested batch."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from podling import _engine
from podling.runtime import ranks
from podling.runtime.devices import is_wrapper, is_xla
from podling.spmd.sharding import ShardingSpec

InputSharding = ShardingSpec | Mapping[Any, ShardingSpec] | None
# Takes a tensor and the keys and field names that lead to it.
Visitor = Callable[[Any, tuple[Any, ...]], Any]


class TensorReference:
    """Stands for a tensor that is saved in a file of its own."""

    __module__ = "torch_xla.utils.serialization"  # as torch_xla's files name it

    def __init__(self, tid: int) -> None:
        self.tid = tid


class DataWrapper:
    """The base of a batch of the user's own class, which says what its tensors are."""

    def get_tensors(self) -> list[torch.Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must define get_tensors().")

    def from_tensors(self, tensors: list[torch.Tensor]) -> Any:
        """A batch like this one, with these in the place of those."""
        raise NotImplementedError(f"{type(self).__name__} must define from_tensors(tensors).")


def map_tensors(data: Any, visit: Visitor, path: tuple[Any, ...] = ()) -> Any:
    """A copy of `data`, of the same types, with each tensor replaced."""
    if isinstance(data, torch.Tensor | TensorReference):
        return visit(data, path)
    if isinstance(data, DataWrapper):
        return data.from_tensors(map_tensors(list(data.get_tensors()), visit, path))
    if isinstance(data, PackedSequence):  # its batch sizes must stay on the CPU
        order = map_tensors(data[2:], visit, path)
        return PackedSequence(visit(data.data, path), data.batch_sizes, *order)
    if isinstance(data, Mapping):
        values = {key: map_tensors(value, visit, (*path, key)) for key, value in data.items()}
        if not isinstance(data, MutableMapping):
            return values
        data = copy.copy(data)
        for key, value in values.items():
            data[key] = value
        return data
    if isinstance(data, list | tuple):
        items = [map_tensors(item, visit, path) for item in data]
        return type(data)(*items) if hasattr(data, "_fields") else type(data)(items)
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data) if hasattr(data, field.name)]
    elif isinstance(data, SimpleNamespace):
        names = list(vars(data))
    else:
        return data
    data = copy.copy(data)
    for name in names:
        object.__setattr__(data, name, map_tensors(getattr(data, name), visit, (*path, name)))
    return data


def view_of(t: torch.Tensor) -> tuple[Any, ...]:
    return (
        id(t) if is_wrapper(t) else t.data_ptr(),
        t.dtype,
        t.shape,
        t.stride(),
        t.is_conj(),
        t.is_neg(),
        t.requires_grad,
    )


def to_cpu(data: Any, convert: bool = True) -> Any:
    """Tensors that are the same view of one storage, as tied weights are, stay one tensor."""
    copies: dict[tuple[Any, ...], torch.Tensor] = {}

    def download(t: torch.Tensor, _: Any) -> torch.Tensor:
        if not is_xla(t):
            return t
        if (view := view_of(t)) not in copies:
            copies[view] = t.cpu()
        return copies[view]

    return map_tensors(data, download) if convert else data


def to_device(data: Any, device: torch.device | str, input_sharding: InputSharding = None) -> Any:
    """Upload now, so that the step need not wait for it."""

    def spec_of(tensor: torch.Tensor, path: tuple[Any, ...]) -> ShardingSpec | None:
        spec = input_sharding
        if isinstance(input_sharding, Mapping):
            spec = next((input_sharding[key] for key in path if key in input_sharding), None)
        return spec if isinstance(spec, ShardingSpec) and spec.can_apply(tensor) else None

    # Left replicated, a minibatch's labels would be too few, and differ from host to host.
    minibatches: dict[int, ShardingSpec] = {}

    def note(tensor: torch.Tensor, path: tuple[Any, ...]) -> torch.Tensor:
        if tensor.dim() and (spec := spec_of(tensor, path)) and spec._joins_processes():
            minibatches.setdefault(len(tensor), spec)
        return tensor

    def send(tensor: torch.Tensor, path: tuple[Any, ...]) -> torch.Tensor:
        spec = spec_of(tensor, path)
        if spec is None and minibatches and tensor.dim() and len(tensor) in minibatches:
            spec = minibatches[len(tensor)]._along_rows(tensor.dim())
        if spec:
            tensor = spec.send(tensor)
        else:
            tensor = tensor.to(device)
            if ranks.is_spmd():
                return tensor  # mark_sharding may still follow
        if is_xla(tensor):
            _engine.prefetch(tensor)
        return tensor

    if input_sharding:
        map_tensors(data, note)
    return map_tensors(data, send)


def check_input_sharding(input_sharding: Any) -> None:
    specs = input_sharding.values() if isinstance(input_sharding, Mapping) else [input_sharding]
    if not all(spec is None or isinstance(spec, ShardingSpec) for spec in specs):
        raise TypeError(
            "input_sharding: expected a ShardingSpec, or a dict of them by the batch's keys, "
            f"but got {input_sharding!r}."
        )
