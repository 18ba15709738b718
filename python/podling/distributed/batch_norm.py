"""Batch normalization over the batches of a process group."""

from typing import Any

import torch
import torch.distributed as dist


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, own: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group = group
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size(group))]
        dist.all_gather(parts, own, group)
        return torch.stack(parts)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        own = torch.empty_like(grad[0])
        dist.reduce_scatter(own, list(grad), group=ctx.group)
        return own, None


def train(norm: torch.nn.SyncBatchNorm, batch: torch.Tensor) -> torch.Tensor:
    """The module's forward pass. The batches may differ in size, and be empty."""
    x = batch.to(torch.promote_types(batch.dtype, torch.float32))
    dims, shape = [0, *range(2, x.dim())], [-1] + [1] * (x.dim() - 2)
    size = x.numel() // x.size(1)
    mean = x.sum(dims) / max(size, 1)
    squares = (x - mean.view(shape)).square().sum(dims)
    own = torch.stack([mean, squares, torch.full_like(mean, size)])
    means, squares, sizes = _Gather.apply(own, norm.process_group).unbind(1)
    total = sizes.detach().sum(0)
    mean = (means * sizes).sum(0) / total
    squares = (squares + sizes * (means - mean).square()).sum(0)

    if norm.track_running_stats and norm.running_mean is not None:
        assert norm.running_var is not None
        assert norm.num_batches_tracked is not None
        count = norm.num_batches_tracked.add_(1)
        weight = 1 / count.to(norm.running_mean.dtype) if norm.momentum is None else norm.momentum
        for running, now in ((norm.running_mean, mean), (norm.running_var, squares / (total - 1))):
            running.lerp_(now.detach().to(running.dtype), weight)
    result = (x - mean.view(shape)) * (squares / total + norm.eps).rsqrt().view(shape)
    if norm.weight is not None:
        result = result * norm.weight.view(shape)
    if norm.bias is not None:
        result = result + norm.bias.view(shape)
    return result.to(batch.dtype)
