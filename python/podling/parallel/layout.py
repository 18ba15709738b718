"""Which axes of a plan's mesh split which dimension of a weight or an activation."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from podling import _engine
from podling.job import topology
from podling.runtime.devices import is_xla
from podling.spmd import sharding
from podling.spmd.mesh import HybridMesh, slice_count
from podling_host.base.plan import Plan

Spec = list[tuple[str, ...]]

_BATCH = ("data", "fsdp", "expert")
_STORAGE = ("fsdp", "expert", "context")  # a weight is gathered over these for its use


class Layout:
    def __init__(self, plan: Plan) -> None:
        slices = slice_count()
        self.sizes = plan.sizes(topology.count(), slices)
        used = {name: size for name, size in self.sizes.items() if size > 1} or {"data": 1}
        across = [slices if name == "data" else 1 for name in used]
        self.mesh = HybridMesh(
            ici_mesh_shape=[size // it for size, it in zip(used.values(), across, strict=True)],
            dcn_mesh_shape=across,
            axis_names=list(used),
        )

    def _dividing(self, size: int, axes: Sequence[str]) -> tuple[str, ...]:
        chosen: list[str] = []
        for axis in axes:
            if self.sizes[axis] > 1 and size % self.parts([*chosen, axis]) == 0:
                chosen.append(axis)
        return tuple(chosen)

    def parts(self, axes: Sequence[str]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def of_weight(
        self, shape: Sequence[int], tensor: int | None, is_experts: bool, is_table: bool
    ) -> Spec:
        """`tensor` is the dimension that tensor parallelism splits."""
        spec: Spec = [() for _ in shape]
        if tensor is not None:
            spec[tensor] = self._dividing(shape[tensor], ["tensor"])
        if is_experts:
            spec[0] = self._dividing(shape[0], ["expert"])
        axes = [it for it in _STORAGE if not any(it in entry for entry in spec)]
        free = [dim for dim, entry in enumerate(spec) if not entry]

        def merit(dim: int) -> tuple[int, int]:
            # Of a table that is split by its width, only the rows that are looked up move.
            return self.parts(self._dividing(shape[dim], axes)), dim if is_table else shape[dim]

        if free:
            dim = max(free, key=merit)
            spec[dim] = self._dividing(shape[dim], axes)
        return spec

    def of_tokens(self, count: int) -> Spec:
        """The axes that split a flat batch of tokens: those before `expert`, that, and the rest."""
        spec: Spec = []
        for axes in _BATCH[:-1], ["expert"], ["context", "tensor"]:
            spec.append(self._dividing(count, axes))
            count //= self.parts(spec[-1])
        return spec

    def pin(self, x: Any, has_tokens: bool) -> Any:
        """An activation, split by its batch and perhaps along its second dimension."""
        if not is_xla(x) or x.dim() == 0 or x.numel() == 0:
            return x
        spec: Spec = [self._dividing(len(x), _BATCH), *[()] * (x.dim() - 1)]
        if has_tokens:
            spec[1] = self._dividing(x.size(1), ["context"])
        if not any(spec):
            return x
        if x.requires_grad and torch.is_grad_enabled():
            return sharding.mark_both_ways(x, self.mesh, spec)
        return sharding.mark_sharding(x.clone(), self.mesh, spec).global_tensor

    def pin_batch(self, _model: nn.Module, args: Any, kwargs: Any) -> Any:
        """A model's forward pre-hook. The batch is the tensors that are as long as the first."""
        given = [it for it in (*args, *kwargs.values()) if is_xla(it) and it.dim() > 0]

        def pin(x: Any) -> Any:
            if not any(x is it for it in given) or len(x) != len(given[0]) or is_marked(x):
                return x
            return self.pin(x, has_tokens=x.dim() == 2 and not x.is_floating_point())

        return tuple(map(pin, args)), {name: pin(it) for name, it in kwargs.items()}


def is_marked(tensor: torch.Tensor) -> bool:
    return _engine.sharding_of(tensor) is not None
