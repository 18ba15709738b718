"""The parts of a tensor that this process holds, on their way to and from the host."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, TensorStorageMetadata
from torch.distributed.checkpoint.planner import ReadItem
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.tensor import DTensor

from podling import _engine
from podling.job import topology
from podling.runtime import ranks
from podling.runtime.devices import is_wrapper, is_xla
from podling.spmd.sharding import holders, indices_of, padded, shard_shape


def is_plain(value: Any) -> bool:
    """Whether it is a dense tensor with data, and no DTensor or the like."""
    if not isinstance(value, torch.Tensor) or value.is_meta or value.layout != torch.strided:
        return False
    return (is_xla(value) and not is_wrapper(value)) or type(value) in (
        torch.Tensor,
        torch.nn.Parameter,
    )


def is_dtensor(value: Any) -> bool:
    """Whether it is a DTensor of which this rank holds a plain shard, and no partial sum."""
    return (
        isinstance(value, DTensor)
        and is_plain(value._local_tensor)
        and value.device_mesh.get_coordinate() is not None
        and not any(it.is_partial() for it in value.placements)
    )


def is_first_holder(tensor: Any) -> bool:
    """Among the ranks that hold the same shard of a DTensor."""
    places = zip(tensor.device_mesh.get_coordinate(), tensor.placements, strict=True)
    return not any(index for index, placement in places if placement.is_replicate())


@dataclass(frozen=True)
class _Tile:
    place: tuple[int, ...]
    local_devices: list[int]
    processes: list[int]

    def chunk(self, sharding: _engine.Sharding, shape: torch.Size) -> ChunkStorageMetadata:
        """Without the padding, so it may be empty."""
        indices = indices_of(sharding, shape, self.place)
        sizes = [it.stop - it.start for it in indices]
        return ChunkStorageMetadata(torch.Size([it.start for it in indices]), torch.Size(sizes))


@functools.cache
def _local_tiles(sharding: _engine.Sharding) -> list[_Tile]:
    devices, local = _engine.global_devices(), topology.local_numbers()
    tiles = []
    for place, numbers in holders(sharding).items():
        if own := [local.index(number) for number in numbers if number in local]:
            tiles.append(_Tile(place, own, sorted({devices[it].process_index for it in numbers})))
    return tiles


def _whole(tensor: torch.Tensor) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([0] * tensor.dim()), tensor.shape)


@dataclass(frozen=True)
class Shard:
    chunk: ChunkStorageMetadata
    download: Callable[[], torch.Tensor]
    processes: list[int] | None = None  # those that hold it; None if it is a whole tensor


def _download(tensor: torch.Tensor, device: int, sizes: torch.Size) -> torch.Tensor:
    shard = _engine.local_shard(tensor, device)
    return shard if shard.shape == sizes else shard[tuple(map(slice, sizes))].clone()


def _shards_of(tensor: torch.Tensor) -> list[Shard]:
    sharding = _engine.placement(tensor)[0] if is_xla(tensor) and ranks.is_spmd() else None
    if sharding is None:
        return [Shard(_whole(tensor), functools.partial(tensor.to, "cpu", copy=True))]
    return [
        Shard(
            chunk,
            functools.partial(_download, tensor, tile.local_devices[0], chunk.sizes),
            tile.processes,
        )
        for tile in _local_tiles(sharding)
        if (chunk := tile.chunk(sharding, tensor.shape)).sizes.numel()
    ]


def split(tensors: Mapping[str, torch.Tensor], flushes: bool = True) -> dict[str, list[Shard]]:
    """Each tensor's distinct local shards. All ranks call it together; downloads then run no
    program. Drop the result before the next step, which could not reuse the buffers it holds."""
    flush = _engine.flush if flushes else lambda: None
    flush()
    detached = {name: tensor.detach() for name, tensor in tensors.items()}
    if ranks.is_spmd():
        # A clone is another reference, except that of a view, which all hosts compute here.
        detached = {name: it.clone() if is_xla(it) else it for name, it in detached.items()}
        flush()
    return {name: _shards_of(tensor) for name, tensor in detached.items()}


def box(tensor: torch.Tensor, offsets: torch.Size, read: ReadItem) -> torch.Tensor:
    """The elements of `tensor` that a read takes or fills."""
    for dim, (start, length) in enumerate(zip(offsets, read.lengths, strict=True)):
        tensor = tensor.narrow(dim, start, length)
    return tensor


def _or_first_element(chunk: ChunkStorageMetadata) -> ChunkStorageMetadata:
    """A host that holds only padding must load too, or its next program would differ."""
    rank = len(chunk.sizes)
    first = ChunkStorageMetadata(torch.Size([0] * rank), torch.Size([1] * rank))
    return chunk if chunk.sizes.numel() else first


class ShardLoader:
    """Gathers on the host what this process's devices hold of `tensor`, as it is marked."""

    def __init__(self, name: str, tensor: torch.Tensor, saved: TensorStorageMetadata) -> None:
        if tensor.shape != saved.size:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)}, but was saved with {list(saved.size)}. "
                "Build it as it was then, or leave it out of the state dict."
            )
        self._chunks = [_whole(tensor)]
        if isinstance(tensor, DTensor):
            self._chunks, tensor = tensor.__create_chunk_list__(), tensor.to_local()
        self._tensor = tensor.detach()
        mark = _engine.sharding_of(tensor) if is_xla(tensor) else None
        sharding = _engine.at_boundary(mark, tensor.shape)
        self._tiles: list[_Tile] = []
        if sharding:
            self._tiles, self._shape = _local_tiles(sharding), shard_shape(sharding, saved.size)
            self._chunks = [_or_first_element(it.chunk(sharding, saved.size)) for it in self._tiles]
        self.reads = create_read_items_for_chunk_list(name, saved, self._chunks)
        self._buffers: dict[int, torch.Tensor] = {}

    def region(self, read: ReadItem) -> torch.Tensor:
        """Where the elements of one of its reads belong."""
        index = read.dest_index.index
        assert index is not None
        fresh = torch.empty(self._chunks[index].sizes, dtype=self._tensor.dtype, device="cpu")
        return box(self._buffers.setdefault(index, fresh), read.dest_offsets, read)

    def upload(self) -> None:
        buffers, self._buffers = self._buffers, {}
        if self._tiles and buffers:
            parts = [padded(buffers.pop(i), self._shape) for i in range(len(self._tiles))]
            held = {d: parts[i] for i, tile in enumerate(self._tiles) for d in tile.local_devices}
            _engine.load_local_shards(self._tensor, [held[device] for device in sorted(held)])
        elif buffers:
            self._tensor.copy_(buffers[0])
