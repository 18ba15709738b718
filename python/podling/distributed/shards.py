"""Tensors that replicas split along their first dimension, and their collectives in buckets."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F

from podling.distributed import collectives
from podling.distributed.collectives import Groups
from podling.runtime import ranks

BUCKET_MIB = 25

Tensors = Sequence[torch.Tensor]


def place(op: str, groups: Groups) -> tuple[int, int]:
    """This replica's position in its group, and the group's size."""
    own = ranks.global_ordinal()
    group = next(it for it in collectives._groups(op, groups) if own in it)
    return group.index(own), len(group)


def pad(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    tensor = torch.atleast_1d(tensor)
    missing = -len(tensor) % multiple
    return F.pad(tensor, [0, 0] * (tensor.dim() - 1) + [0, missing]) if missing else tensor


def unpad(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A view of joined shards, flattened or not, in the shape from which they were cut."""
    return tensor.flatten()[: math.prod(shape)].view(shape)


def buckets(tensors: Tensors, most_bytes: float) -> list[list[int]]:
    """Positions of tensors of one dtype. A large one travels alone, and so needs no copy."""
    found: list[list[int]] = []
    filling: dict[torch.dtype, tuple[list[int], int]] = {}
    for i, tensor in enumerate(tensors):
        bucket, size = filling.get(tensor.dtype, ([], 0))
        if not bucket or size + tensor.nbytes > most_bytes:
            bucket, size = [], 0
            found.append(bucket)
        bucket.append(i)
        filling[tensor.dtype] = bucket, size + tensor.nbytes
    return found


def _coalesced(
    tensors: Tensors,
    parts: tuple[int, int],
    exchange: Callable[[torch.Tensor], torch.Tensor],
    mib: float,
) -> list[torch.Tensor]:
    """Each tensor has `parts[0]` shards before the exchange, and `parts[1]` after it."""
    results = list(tensors)
    for bucket in buckets(tensors, mib * 2**20 * parts[0] / max(parts)):
        rows = [tensors[i].reshape(parts[0], tensors[i].numel() // parts[0]) for i in bucket]
        received = exchange(torch.cat(rows, 1)).split([row.size(1) for row in rows], 1)
        for i, piece in zip(bucket, received, strict=True):
            length, *rest = tensors[i].shape
            results[i] = piece.reshape(length // parts[0] * parts[1], *rest).clone()
    return results


def all_gather(shards: Tensors, groups: Groups, mib: float = BUCKET_MIB) -> list[torch.Tensor]:
    _, count = place("all_gather", groups)
    return _coalesced(shards, (1, count), lambda x: collectives.all_gather(x, 0, groups), mib)


def reduce_scatter(
    reduce_type: str, tensors: Tensors, scale: float, groups: Groups, mib: float = BUCKET_MIB
) -> list[torch.Tensor]:
    _, count = place("reduce_scatter", groups)
    if uneven := [len(it) for it in tensors if len(it) % count]:
        raise ValueError(
            f"reduce_scatter: {count} replicas do not divide a size of {uneven[0]}. Pad it first."
        )

    def exchange(rows: torch.Tensor) -> torch.Tensor:
        return collectives.reduce_scatter(reduce_type, rows, scale, 0, count, groups)

    return _coalesced(tensors, (count, 1), exchange, mib)


@torch.no_grad()
def clip_grad_norm_(
    params: Iterable[torch.Tensor], max_norm: float, norm_type: float, over: Sequence[Groups]
) -> torch.Tensor:
    """Clips by the norm of all shards, which is reduced over each of the groupings in turn."""
    params, order = list(params), float(norm_type)
    if not order > 0:  # the padding would count
        raise ValueError(f"clip_grad_norm_: expected a norm_type above 0, but got {norm_type}.")
    gradients = [it.grad for it in params if it.grad is not None]
    norm = torch.nn.utils.get_total_norm(gradients, order).to("xla")
    norm = norm.to(torch.promote_types(norm.dtype, torch.float32))
    for groups in over:
        if order == math.inf:
            norm = collectives.all_reduce("max", norm, groups=groups)
        else:
            norm = collectives.all_reduce("sum", norm**order, groups=groups) ** (1 / order)
    torch.nn.utils.clip_grads_with_norm_(params, max_norm, norm)
    return norm
