"""Under SPMD, stretches of a step in which each device computes on its own shard."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from podling import _engine
from podling.spmd.mesh import Mesh, PartitionSpec, get_global_mesh
from podling.spmd.sharding import XLAShardedTensor, sharding_for, unwrap


def _arguments(sharding: _engine.Sharding) -> tuple[Any, ...]:
    return sharding.mesh_shape, sharding.partitions, sharding.axes


def _join(x: torch.Tensor, sharding: _engine.Sharding, summed: list[int]) -> Any:
    shape, partitions, axes = _arguments(sharding)
    return torch.ops.podling.to_global(x, shape, partitions, [summed, *axes] if summed else axes)


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sharding: _engine.Sharding) -> torch.Tensor:
        ctx.sharding = sharding
        return torch.ops.podling.to_local(x, *_arguments(sharding))

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        # Devices that got copies of one shard each hold a part of its gradient.
        return _join(grad, ctx.sharding, _spare_axes(ctx.sharding)), None


class _ToGlobal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, sharding: _engine.Sharding, summed: list[int]) -> Any:
        ctx.sharding, ctx.summed = sharding, summed
        return _join(x, sharding, summed)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        local = torch.ops.podling.to_local(grad, *_arguments(ctx.sharding))
        # Devices that gave copies of one shard share its gradient.
        spare = set(_spare_axes(ctx.sharding)).difference(ctx.summed)
        copies = math.prod(ctx.sharding.mesh_shape[axis] for axis in spare)
        return local / copies if copies > 1 else local, None, None


def _spare_axes(sharding: _engine.Sharding) -> list[int]:
    used = {axis for entry in sharding.axes for axis in entry}
    return [axis for axis, size in enumerate(sharding.mesh_shape) if size > 1 and axis not in used]


def _sharding(op: str, x: torch.Tensor, mesh: Mesh | None, spec: PartitionSpec) -> _engine.Sharding:
    mesh = mesh or get_global_mesh()
    if mesh is None:
        raise ValueError(f"{op}: there is no mesh. Pass mesh=, or call set_global_mesh first.")
    return sharding_for(op, x, mesh, spec)


def to_local(x: torch.Tensor, mesh: Mesh | None, spec: PartitionSpec) -> torch.Tensor:
    op = "enable_manual_sharding"
    x = unwrap(op, x)
    sharding = _sharding(op, x, mesh, spec)
    if any(size % count for size, count in zip(x.shape, sharding.tile_counts(), strict=True)):
        raise ValueError(
            f"{op}: the spec {spec} splits the shape {list(x.shape)} into "
            f"{sharding.tile_counts()} parts, which must be equal. Pad the tensor."
        )
    return _ToLocal.apply(x, sharding)


def to_global(
    x: torch.Tensor, mesh: Mesh | None, spec: PartitionSpec, summed: Sequence[str] = ()
) -> torch.Tensor:
    """The devices along the `summed` axes hold addends of one shard."""
    op = "disable_manual_sharding"
    x = unwrap(op, x)
    sharding = _sharding(op, x, mesh, spec)
    return _ToGlobal.apply(x, sharding, [sharding.axis_names.index(it) for it in summed])


def enable_manual_sharding(
    t: torch.Tensor, partition_spec: PartitionSpec, *, mesh: Mesh | None = None
) -> XLAShardedTensor:
    """One shard of `t`. Each device computes on its own, until `disable_manual_sharding`."""
    return XLAShardedTensor(to_local(t, mesh, partition_spec))


def disable_manual_sharding(
    t: torch.Tensor,
    partition_spec: PartitionSpec,
    full_shape: Sequence[int],
    *,
    mesh: Mesh | None = None,
) -> XLAShardedTensor:
    """The tensor whose shards are the devices' `t`."""
    whole = to_global(t, mesh, partition_spec)
    if list(whole.shape) != list(full_shape):
        raise ValueError(
            f"disable_manual_sharding: with the spec {partition_spec}, shards of {list(t.shape)} "
            f"make a tensor of {list(whole.shape)}, but full_shape is {list(full_shape)}."
        )
    return XLAShardedTensor(whole)


def _alike(a: Any, b: Any) -> tuple[Any, Any]:
    if a is None or b is None:
        return a, b
    a, b = unwrap("shard_as", a), unwrap("shard_as", b)
    if a.shape != b.shape:
        raise ValueError(f"shard_as: the shapes {list(a.shape)} and {list(b.shape)} differ.")
    # Shardings spread through the selection, before XLA sees that its condition is constant.
    always = torch.ones_like(a, dtype=torch.bool)
    return a.where(always, b.detach().to(a.dtype)), b.where(always, a.detach().to(b.dtype))


def shard_as(a: Any, b: Any) -> tuple[Any, Any]:
    """`a` and `b`, two tensors or equal nests of them, split alike in a way that XLA chooses."""
    (first, tree), (second, other) = tree_flatten(a), tree_flatten(b)
    if tree != other:
        raise ValueError(f"shard_as: the structures {tree} and {other} differ.")
    pairs = list(map(_alike, first, second))
    return tree_unflatten([x for x, _ in pairs], tree), tree_unflatten([y for _, y in pairs], tree)
