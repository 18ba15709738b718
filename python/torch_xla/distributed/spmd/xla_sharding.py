"""Has the names of `torch_xla.distributed.spmd`, which programs also import from here."""

import sys
from typing import Any

import torch
from torch import nn

from podling import _engine
from podling.compile.rematerialization import optimization_barrier_
from podling.runtime.devices import is_xla
from podling.spmd.mesh import PartitionSpec as PartitionSpec
from podling.spmd.sharding import XLAShardedTensor, mark_sharding, mark_sharding_with_gradients
from torch_xla.distributed.fsdp.utils import XLAPatchedLinear as XLAPatchedLinear
from torch_xla.distributed.fsdp.utils import (
    apply_xla_patch_to_nn_linear as apply_xla_patch_to_nn_linear,
)

# A mark may replace another.
annotate_custom_sharding = mark_sharding


def wrap_as_sharded_tensor(
    t: torch.Tensor, mesh_shape: Any = None, partition_spec: Any = None
) -> XLAShardedTensor:
    """The tensor's mark already has the other two."""
    return t if isinstance(t, XLAShardedTensor) else XLAShardedTensor(t)


def unwrap_sharded_tensor(t: torch.Tensor) -> torch.Tensor:
    return t.global_tensor if isinstance(t, XLAShardedTensor) else t


def wrap_if_sharded(x: Any) -> Any:
    return wrap_as_sharded_tensor(x) if is_xla(x) and _engine.sharding_of(x) else x


def xla_patched_nn_linear_forward(m: nn.Linear, input: torch.Tensor) -> torch.Tensor:
    return nn.functional.linear(input, m.weight, m.bias)


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


class EinsumLinear(nn.Linear):
    pass


def apply_backward_optimization_barrier(m: nn.Module) -> None:
    """The backward pass finishes the gradients of `m` before it goes on to the layers below."""

    def fence(module: nn.Module, grad_input: Any, _: Any) -> None:
        gradients: list[Any] = [*grad_input, *(it.grad for it in module.parameters())]
        optimization_barrier_(list(filter(is_xla, gradients)))

    m.register_full_backward_hook(fence)


def __getattr__(name: str) -> Any:
    package = sys.modules["torch_xla.distributed.spmd"]
    if name not in package.__all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(package, name)
