"""Marking how tensors are split, and reaching their shards."""

import ast
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from podling import _engine
from podling.job import topology
from podling.runtime import ranks
from podling.runtime.devices import name_of, require_xla
from podling.spmd import weights
from podling.spmd.mesh import Mesh, PartitionSpec


class ShardingType(IntEnum):
    REPLICATED = 0
    MAXIMAL = 1
    TUPLE = 2
    TILED = 3
    MANUAL = 4
    PARTIAL = 5
    UNKNOWN = 6


@dataclass
class XLAShard:
    data: torch.Tensor  # all have one shape, so the last of an uneven split end in padding
    indices: Any  # a slice for each dimension, or ... for a whole copy
    shard_device: str
    replica_id: int  # among the shards with the same indices

    @property
    def unpadded_data(self) -> torch.Tensor:
        if self.indices is ...:
            return self.data
        return self.data[tuple(slice(it.stop - it.start) for it in self.indices)]

    @unpadded_data.setter
    def unpadded_data(self, t: torch.Tensor) -> None:
        self.unpadded_data[...] = t


def holders(sharding: _engine.Sharding | None) -> dict[tuple[int, ...], list[int]]:
    """The devices that hold each tile, in row-major order of the tiles."""
    tiles: dict[tuple[int, ...], list[int]] = {}
    for number in range(topology.count()):
        tiles.setdefault(tuple(sharding.tile_of(number)) if sharding else (), []).append(number)
    return dict(sorted(tiles.items()))


def hlo_text(sharding: _engine.Sharding | None) -> str:
    """As XLA prints it: "{devices=[2,1,2]0,1,2,3 last_tile_dim_replicate}"."""
    tiles = list(holders(sharding).values())
    if sharding is None or len(tiles) == 1:
        return "{replicated}"
    copies = [len(tiles[0])] if len(tiles[0]) > 1 else []
    counts = ",".join(map(str, sharding.tile_counts() + copies))
    devices = ",".join(str(number) for tile in tiles for number in tile)
    return f"{{devices=[{counts}]{devices}{' last_tile_dim_replicate' * len(copies)}}}"


def shard_shape(sharding: _engine.Sharding, shape: Sequence[int]) -> list[int]:
    """With padding."""
    return [-(-size // count) for size, count in zip(shape, sharding.tile_counts(), strict=True)]


def indices_of(
    sharding: _engine.Sharding, shape: Sequence[int], tile: Sequence[int]
) -> list[slice]:
    """The elements that a tile holds, which may be none."""
    parts = zip(tile, shard_shape(sharding, shape), shape, strict=True)
    return [slice(min(i * each, size), min((i + 1) * each, size), 1) for i, each, size in parts]


def padded(part: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if list(part.shape) == list(shape):
        return part
    shard = part.new_zeros(shape)
    shard[tuple(map(slice, part.shape))] = part
    return shard


def spec_of_placements(
    op: str, t: torch.Tensor, placements: Sequence[Any] | None, mesh_shape: Sequence[int] = ()
) -> list[tuple[int, ...]]:
    if mesh_shape and placements is not None and len(placements) != len(mesh_shape):
        raise ValueError(
            f"{op}: expected one placement for each axis of the mesh {mesh_shape}, "
            f"but got {list(placements)}."
        )
    spec: list[tuple[int, ...]] = [()] * t.dim()
    for axis, placement in enumerate(placements or ()):
        if placement.is_shard() and -t.dim() <= placement.dim < t.dim():
            spec[placement.dim] += (axis,)
        elif not placement.is_replicate():
            raise ValueError(
                f"{op}: expected Replicate(), or Shard() of a dimension of the shape "
                f"{list(t.shape)}, but got {placement!r}."
            )
    return spec


class _NotMarkedError(ValueError, AttributeError):
    """PyTorch/XLA raises the first, and `hasattr` needs the second."""


class XLAShardedTensor(torch.Tensor):
    """A tensor together with its shards. Ops on it give plain tensors."""

    global_tensor: torch.Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, tensor: torch.Tensor) -> "XLAShardedTensor":
        wrapped = tensor.as_subclass(cls)
        wrapped.global_tensor = unwrap("XLAShardedTensor", tensor)
        return wrapped

    def __init__(self, tensor: torch.Tensor) -> None:
        pass

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.global_tensor.__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> "XLAShardedTensor":
        return XLAShardedTensor(self.global_tensor.__deepcopy__(memo))

    @property
    def sharding_spec(self) -> str:
        return hlo_text(_engine.sharding_of(self) or _engine.placement(self)[0])

    @property
    def sharding_type(self) -> ShardingType:
        if "devices" not in self.sharding_spec:
            return ShardingType.REPLICATED
        return ShardingType.PARTIAL if "replicate" in self.sharding_spec else ShardingType.TILED

    @property
    def placements(self) -> tuple[Any, ...]:
        """DTensor's, one for each axis of the mark's mesh."""
        from torch.distributed.tensor import Replicate, Shard

        if (mark := _engine.sharding_of(self)) is None:
            raise _NotMarkedError("placements: the tensor has no mark. Call mark_sharding first.")
        dims = {axis: dim for dim, axes in enumerate(mark.axes) for axis in axes}
        axes = range(len(mark.mesh_shape))
        return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in axes)

    def redistribute(
        self, device_mesh: Mesh, placements: Sequence[Any], *, async_op: bool = False
    ) -> "XLAShardedTensor":
        """A copy that is split by DTensor's placements."""
        if any(it.is_partial() for it in placements):
            raise NotImplementedError("redistribute: use Shard or Replicate, not Partial.")
        if any(it.is_shard() and it.dim >= self.dim() for it in placements):
            raise IndexError(f"redistribute: {placements} exceeds the shape {list(self.shape)}.")
        spec = spec_of_placements("redistribute", self, placements, device_mesh.mesh_shape)
        return mark_sharding(self.global_tensor.clone(), device_mesh, spec)

    @property
    def local_shards(self) -> list[XLAShard]:
        """CPU copies of what this process's devices hold."""
        sharding = _engine.placement(self)[0]
        copies = {n: i for tile in holders(sharding).values() for i, n in enumerate(tile)}
        return [
            XLAShard(
                data,
                indices_of(sharding, self.shape, sharding.tile_of(number)) if sharding else ...,
                name_of(number),
                copies[number],
            )
            for number, data in zip(
                topology.local_numbers(), _engine.local_shards(self), strict=False
            )
        ]

    def load_local_shards_(self, shards: Sequence[XLAShard]) -> None:
        names = [name_of(number) for number in topology.local_numbers()]
        by_device = {shard.shard_device: shard.data for shard in shards}
        if sorted(shard.shard_device for shard in shards) != sorted(names):
            raise ValueError(
                f"load_local_shards_: expected one shard for each of {names}, "
                f"but got them for {[shard.shard_device for shard in shards]}."
            )
        if _engine.sharding_of(self) is None and (sharding := _engine.placement(self)[0]):
            _engine.mark_sharding(self, sharding)
        _engine.load_local_shards(self, [by_device[name] for name in names])


def unwrap(op: str, tensor: Any) -> torch.Tensor:
    require_xla(op, tensor)
    if not ranks.is_spmd():
        raise RuntimeError(
            f"{op}: SPMD is off. Call torch_xla.runtime.use_spmd() first, or set XLA_USE_SPMD=1."
        )
    return tensor.global_tensor if isinstance(tensor, XLAShardedTensor) else tensor


def sharding_for(op: str, t: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> _engine.Sharding:
    sharding = mesh.sharding(op, spec)
    if len(spec) != t.dim():
        raise ValueError(
            f"{op}: the spec {spec} has {len(spec)} entries, but the tensor has shape "
            f"{list(t.shape)}. Give one entry per dimension, with None for those to replicate."
        )
    return sharding


@functools.cache
def _parse(mesh: str, spec: str) -> tuple[Any, PartitionSpec]:
    return Mesh.from_str(mesh), ast.literal_eval(spec)


def _mark_in_graph(t: torch.Tensor, op: str, mesh: str | None, spec: str) -> None:
    if mesh is None:
        clear_sharding(t)
    elif _engine.sharding_of(t) is not sharding_for(op, t, *_parse(mesh, spec)):
        _mark(op, t, *_parse(mesh, spec))


# It changes no element, so to autograd it is no write. A graph's ops run in order on real tensors.
_library = torch.library.Library("podling", "FRAGMENT")
_library.define("mark_sharding(Tensor t, str op, str? mesh, str spec) -> ()")
_library.impl("mark_sharding", _mark_in_graph, "CompositeExplicitAutograd")
_library.impl("mark_sharding", lambda *_: None, "Meta")
torch.fx.node.has_side_effect(torch.ops.podling.mark_sharding.default)


def _is_traced(tensor: Any) -> bool:
    return torch.compiler.is_dynamo_compiling() or (torch.is_tensor(tensor) and is_fake(tensor))


def _mark(op: str, tensor: Any, mesh: Mesh, spec: PartitionSpec) -> torch.Tensor:
    if not isinstance(mesh, Mesh):
        raise TypeError(f"{op}: expected a Mesh, but got {type(mesh).__name__}.")
    if _is_traced(tensor):
        torch.ops.podling.mark_sharding.default(tensor, op, mesh._text, repr(spec))
        return tensor
    plain = unwrap(op, tensor)
    set_mark(plain, sharding_for(op, plain, mesh, spec))
    return plain


def set_mark(t: torch.Tensor, sharding: _engine.Sharding) -> None:
    _engine.mark_sharding(t, sharding)
    weights.shard_gradient_as_it_comes(t)
    weights.watch_replacements()


def mark_sharding(t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec) -> XLAShardedTensor:
    """Split `t` in place. Each entry of the spec is None, a mesh axis, or a tuple of axes."""
    plain: Any = _mark("mark_sharding", t, mesh, partition_spec)
    if not _is_traced(plain):
        return XLAShardedTensor(plain)
    view = plain.view_as(plain)  # a graph holds no subclass
    view.global_tensor = plain
    return view


class _MarkBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> torch.Tensor:
        ctx.arguments = mesh, spec
        return _mark("mark_sharding_with_gradients", x.clone(), mesh, spec)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _MarkBothWays.apply(grad, *ctx.arguments), None, None


def mark_sharding_with_gradients(
    t: torch.Tensor, mesh: Mesh, partition_spec: PartitionSpec
) -> torch.Tensor:
    """As `mark_sharding`; the gradient that flows back through the result is split alike."""
    plain = _mark("mark_sharding_with_gradients", t, mesh, partition_spec)
    return _MarkBothWays.apply(plain, mesh, partition_spec)


def mark_both_ways(t: torch.Tensor, mesh: Mesh, spec: PartitionSpec) -> torch.Tensor:
    """The same for a copy, which leaves `t` as it is."""
    return _MarkBothWays.apply(t, mesh, spec)


def clear_sharding(t: torch.Tensor) -> torch.Tensor:
    """Replicate `t` and forget its mark."""
    if _is_traced(t):
        torch.ops.podling.mark_sharding.default(t, "clear_sharding", None, "")
        return t
    plain = unwrap("clear_sharding", t)
    _engine.mark_sharding(plain, None)
    return plain


@dataclass
class ShardingSpec:
    """How a loader splits the tensors that have one dimension for each entry of the spec.
    With `minibatch`, each process loads only its own part of the first dimension."""

    mesh: Mesh
    partition_spec: PartitionSpec
    minibatch: bool = False
    _may_share_rows: bool = field(default=False, init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        self.mesh.sharding("ShardingSpec", self.partition_spec)

    def can_apply(self, t: torch.Tensor) -> bool:
        return t.dim() == len(self.partition_spec)

    def xla_spec(self, t: torch.Tensor) -> "ShardingSpec | None":
        return self if self.can_apply(t) else None

    def apply(self, t: torch.Tensor) -> None:
        _mark("ShardingSpec", t, self.mesh, self.partition_spec)

    def _own_parts(self) -> tuple[list[int], int]:
        """The parts of the first dimension that this process holds, and how many there are."""
        sharding = self.mesh.sharding("ShardingSpec", self.partition_spec)
        own = {sharding.tile_of(number)[0] for number in topology.local_numbers()}
        return sorted(own), sharding.tile_counts()[0]

    def _joins_processes(self) -> bool:
        """Whether what this process loads is only its share of a batch."""
        return self.minibatch and len(topology.numbers_by_process()) > 1

    def local_rows(self, batch_size: int) -> list[int]:
        """The rows of a global batch that this process must load, in that order."""
        if not self._joins_processes():
            return list(range(batch_size))
        own, parts = self._own_parts()
        rows, rest = divmod(batch_size, parts)
        if rest or rows < 1:
            raise ValueError(
                f"ShardingSpec: the mesh splits a batch into {parts} parts, so on several hosts "
                f"its size must be a multiple of that, but it is {batch_size}."
            )
        self._may_share_rows = True
        return [part * rows + row for part in own for row in range(rows)]

    def _along_rows(self, rank: int) -> "ShardingSpec":
        """For the labels that go with a minibatch, whatever their number of dimensions."""
        spec = ShardingSpec(self.mesh, (self.partition_spec[0], *[None] * (rank - 1)), True)
        spec._may_share_rows = True
        return spec

    def send(self, t: torch.Tensor) -> torch.Tensor:
        if not self._joins_processes() or t.dim() == 0:
            self.apply(moved := t.to("xla"))
            return moved
        own, count = self._own_parts()
        if len(t) % len(own) or (count == 1 and not self._may_share_rows):
            raise ValueError(
                f"ShardingSpec: with minibatch=True the spec must split the first dimension, and "
                f"this process's {len(t)} rows must divide among its {len(own)} part(s) of it. "
                "For a short last batch, give the DataLoader drop_last=True."
            )
        shape = (len(t) // len(own) * count, *t.shape[1:])
        self.apply(whole := torch.empty(shape, dtype=t.dtype, device="xla"))
        if whole.numel() == 0:
            return whole
        stored = _engine.at_boundary(self.mesh.sharding("ShardingSpec", self.partition_spec), shape)
        parts = dict(zip(own, t.chunk(len(own)), strict=True))

        def shard_of(number: int) -> torch.Tensor:
            if stored is None:
                return t
            tile = stored.tile_of(number)
            part = parts[tile[0]][(slice(None), *indices_of(stored, shape, tile)[1:])]
            return padded(part, shard_shape(stored, shape))

        _engine.load_local_shards(whole, list(map(shard_of, topology.local_numbers())))
        return whole
