"""Collectives with gradients. Those of `xla_model` have them too."""

import torch
from torch import nn

from podling.distributed import collectives
from podling.runtime import ranks


def all_gather(value: torch.Tensor, dim: int = 0) -> torch.Tensor:
    return collectives.all_gather(value, dim)


def all_reduce(
    reduce_type: str, value: torch.Tensor, scale: float = 1.0, groups: collectives.Groups = None
) -> torch.Tensor:
    return collectives.all_reduce(reduce_type, value, scale, groups)


class AllGather:
    apply = staticmethod(all_gather)


class AllReduce:
    @staticmethod
    def apply(
        input: torch.Tensor, reduce_type: str, scale: float, groups: collectives.Groups
    ) -> torch.Tensor:
        return all_reduce(reduce_type, input, scale, groups)


class AllReduceSumLayer:
    @staticmethod
    def apply(x: torch.Tensor) -> torch.Tensor:
        return all_reduce("sum", x)


def distributed_mm(w: torch.Tensor, x: torch.Tensor, split: int = 1) -> torch.Tensor:
    """The replicas' `w` side by side, times this one's `x`, in `split` parts of its columns."""
    if len(x) != w.size(1) * ranks.world_size() or x.size(1) % split:
        raise AssertionError(
            f"distributed_mm: expected an x with {w.size(1) * ranks.world_size()} rows and a "
            f"multiple of {split} columns, but got the shape {list(x.shape)}."
        )
    count, results = ranks.world_size(), []
    for columns in x.chunk(split, 1):
        product = w @ collectives.all_to_all(columns, 0, 1, count)
        results.append(collectives.reduce_scatter("sum", product, 1, 1, count))
    return torch.cat(results, 1)


class SyncBatchNorm(nn.Module):
    """Batch normalization over the replicas' batches, which must have one size. Unlike PyTorch's,
    its running variance is the biased one."""

    running_mean: torch.Tensor
    running_var: torch.Tensor

    def __init__(self, num_features: int, eps: float = 1e-5, momentum: float = 0.1) -> None:
        super().__init__()
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.weight = nn.Parameter(torch.ones(num_features))
        self.bias = nn.Parameter(torch.zeros(num_features))
        self.register_buffer("running_mean", torch.zeros(num_features))
        self.register_buffer("running_var", torch.ones(num_features))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        if batch.dim() < 2 or batch.size(1) != self.num_features:
            raise AssertionError(
                f"SyncBatchNorm: expected {self.num_features} features in dimension 1, but got the "
                f"shape {list(batch.shape)}."
            )
        x = batch.movedim(1, -1).to(torch.promote_types(batch.dtype, torch.float32))
        mean, variance = self.running_mean, self.running_var
        if self.training:
            own = torch.stack(torch.var_mean(x.flatten(0, -2), 0, correction=0))
            variances, means = all_gather(own[None]).unbind(1)
            mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
            for running, now in ((self.running_mean, mean), (self.running_var, variance)):
                running.lerp_(now.detach().to(running.dtype), self.momentum)
        result = (x - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias
        return result.to(batch.dtype).movedim(-1, 1)

    def extra_repr(self) -> str:
        return f"{self.num_features}, eps={self.eps}"
