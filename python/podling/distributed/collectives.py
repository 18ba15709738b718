"""Collectives among replicas. They are recorded like any op, and compiled into the step."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from podling.runtime import ranks
from podling.runtime.devices import require_xla

Groups = Sequence[Sequence[int]] | None
Tensors = TypeVar("Tensors", torch.Tensor, Sequence[torch.Tensor])

_REDUCTIONS = ("sum", "mul", "and", "or", "xor", "min", "max")
_BUCKET_BYTES = 25 << 20  # as DistributedDataParallel has
_ops = torch.ops.podling


def _groups(op: str, groups: Groups, equal: bool = True) -> list[list[int]]:
    count = ranks.world_size()
    listed = [[int(replica) for replica in group] for group in groups or [range(count)]]
    if not all(listed) or sorted(r for group in listed for r in group) != list(range(count)):
        raise ValueError(
            f"{op}: the groups must hold each of the {count} replicas once, but are {listed}."
        )
    if equal and len({len(group) for group in listed}) > 1:
        raise ValueError(f"{op}: the groups must have one size, but are {listed}.")
    return listed


def _require_reduction(op: str, reduce_type: str) -> None:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"{op}: expected one of {_REDUCTIONS}, but got {reduce_type!r}.")


def _require_count(op: str, name: str, count: int, groups: list[list[int]]) -> None:
    if count != len(groups[0]):
        raise ValueError(f"{op}: {name} is {count}, but a group has {len(groups[0])} replicas.")


def update(
    tensors: Sequence[torch.Tensor], exchange: Callable[[list[torch.Tensor]], list[torch.Tensor]]
) -> None:
    """One collective for each dtype, written back in place."""
    by_dtype: dict[torch.dtype, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_dtype.setdefault(tensor.dtype, []).append(tensor.detach())
    for alike in by_dtype.values():
        torch._foreach_copy_(alike, exchange(alike))


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, op: str, scale: float | None, groups: Groups) -> Any:
        (result,) = _ops.all_reduce([x], op, scale, groups)
        ctx.arguments = op, scale, groups
        if op != "sum":
            ctx.save_for_backward(x, result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        op, scale, groups = ctx.arguments
        total = _AllReduce.apply(grad, "sum", None, groups)
        if op == "sum":
            return total if scale is None else total * scale, None, None, None
        x, result = ctx.saved_tensors
        if op == "mul":
            return total * result / x, None, None, None
        factor = 1 if scale is None else scale
        chosen = (x * factor == result).to(x.dtype)
        share = chosen / _AllReduce.apply(chosen, "sum", None, groups)
        return total * share * factor, None, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int, groups: Groups) -> Any:
        ctx.arguments = x.shape, dim, groups
        return _ops.all_gather(x, dim, groups)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        shape, dim, groups = ctx.arguments
        return _ReduceScatter.apply(grad, "sum", None, dim, groups).view(shape), None, None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, op: str, scale: float | None, dim: int, groups: Groups
    ) -> Any:
        ctx.arguments = op, scale, dim, groups
        return _ops.reduce_scatter(x, op, scale, dim, groups)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        op, scale, dim, groups = ctx.arguments
        if op != "sum":
            raise NotImplementedError(f"reduce_scatter: only a sum has a gradient, not {op!r}.")
        whole = _AllGather.apply(grad if scale is None else grad * scale, dim, groups)
        return whole, None, None, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, split: int, concat: int, groups: Groups) -> Any:
        ctx.inverse = concat, split, groups
        return _ops.all_to_all(x, split, concat, groups)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _AllToAll.apply(grad, *ctx.inverse), None, None, None


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, pairs: list[list[int]]) -> Any:
        ctx.inverse = [pair[::-1] for pair in pairs]
        return _ops.collective_permute(x, pairs)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return _Permute.apply(grad, ctx.inverse), None


def all_reduce(
    reduce_type: str,
    inputs: Tensors,
    scale: float = 1.0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Tensors:
    """A new tensor for a tensor; a list is updated in place."""
    _require_reduction("all_reduce", reduce_type)
    require_xla("all_reduce", *(inputs if isinstance(inputs, list | tuple) else [inputs]))
    arguments = reduce_type, None if scale == 1 else scale, _groups("all_reduce", groups, False)
    if isinstance(inputs, torch.Tensor):
        return _AllReduce.apply(inputs, *arguments)
    update(inputs, lambda alike: _ops.all_reduce(alike, *arguments))
    return inputs


def _each(op: str, value: Any, output: Any, exchange: Callable[[torch.Tensor], Any]) -> Any:
    """Apply to a tensor or to each of a list, and fill `output` if there is one."""
    if isinstance(value, list | tuple):
        outputs = [None] * len(value) if output is None else output
        return [_each(op, x, out, exchange) for x, out in zip(value, outputs, strict=True)]
    require_xla(op, value)
    result = exchange(value)
    if output is None:
        return result
    if output.shape != result.shape:
        raise ValueError(
            f"{op}: expected an output of shape {list(result.shape)}, got {list(output.shape)}."
        )
    return output.copy_(result)


def all_gather(
    value: Any,
    dim: int = 0,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """The tensors of a group's replicas, joined along `dim` in the group's order."""
    listed = _groups("all_gather", groups)
    return _each("all_gather", value, output, lambda x: _AllGather.apply(x, dim, listed))


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    pin_layout: bool = True,
    channel_id: int | None = None,
    use_global_device_ids: bool | None = None,
) -> Any:
    """This replica's slice of the reduction."""
    _require_reduction("reduce_scatter", reduce_type)
    listed = _groups("reduce_scatter", groups)
    _require_count("reduce_scatter", "shard_count", shard_count, listed)
    arguments = reduce_type, None if scale == 1 else scale, scatter_dim, listed
    return _each("reduce_scatter", input, output, lambda x: _ReduceScatter.apply(x, *arguments))


def all_to_all(
    value: torch.Tensor,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    pin_layout: bool = True,
) -> Any:
    """Send the i-th slice to the i-th replica of the group, and join the slices that arrive."""
    require_xla("all_to_all", value)
    listed = _groups("all_to_all", groups)
    _require_count("all_to_all", "split_count", split_count, listed)
    return _AllToAll.apply(value, split_dimension, concat_dimension, listed)


def collective_permute(value: torch.Tensor, pairs: Sequence[Sequence[int]]) -> Any:
    """Send along each [source, target] pair. A replica that is no target gets zeros."""
    require_xla("collective_permute", value)
    count, listed = ranks.world_size(), [list(pair) for pair in pairs]
    valid = all(len(pair) == 2 and set(pair) <= set(range(count)) for pair in listed)
    if not valid or any(len(set(ends)) < len(listed) for ends in zip(*listed, strict=True)):
        raise ValueError(
            f"collective_permute: expected [source, target] pairs of replicas below {count}, with "
            f"no source or target twice, but got {listed}."
        )
    if not listed:
        return torch.zeros_like(value)
    return value.clone() if count == 1 else _Permute.apply(value, listed)


def collective_broadcast(
    tensors: Sequence[torch.Tensor],
    root_ordinal: int = 0,
    groups: Groups = None,
    pin_layout: bool = True,
) -> None:
    """In place. A group without the root hears from its replica in the root's position."""
    listed = _groups("collective_broadcast", groups, False)
    places = [group.index(root_ordinal) for group in listed if root_ordinal in group]
    if not places or any(len(group) <= places[0] for group in listed):
        raise ValueError(
            f"collective_broadcast: the root {root_ordinal} has no place in each of {listed}."
        )
    require_xla("collective_broadcast", *tensors)
    roots = [group[places[0]] for group in listed]
    update(tensors, lambda alike: _ops.broadcast(alike, roots, listed))


def broadcast_master_param(model: torch.nn.Module) -> None:
    """Give every replica the parameters and buffers of replica 0."""
    collective_broadcast([*model.parameters(), *model.buffers()])


def is_shard(param: torch.Tensor) -> bool:
    """Of FSDP, whose backward pass has reduced its gradient."""
    return getattr(param, "_shard_count", 1) > 1


def gradients_of(optimizer: torch.optim.Optimizer, with_shards: bool = False) -> list[torch.Tensor]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    params = [param for param in params if with_shards or not is_shard(param)]
    return [param.grad for param in params if param.grad is not None]


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """The last layers' first, so that they travel while the backward pass goes on."""
    bucket: list[torch.Tensor] = []
    size = 0
    for gradient in reversed(gradients):
        bucket.append(gradient)
        size += gradient.nbytes
        if size >= _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
    if bucket:
        yield bucket


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: Groups = None, pin_layout: bool = True
) -> None:
    """Average the gradients over each group. Those of FSDP only over groups that are given."""
    if ranks.world_size() > 1:
        listed = _groups("reduce_gradients", groups)
        for bucket in _buckets(gradients_of(optimizer, with_shards=groups is not None)):
            all_reduce("sum", bucket, 1 / len(listed[0]), listed)
