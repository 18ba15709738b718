"""Has the names of `torch_xla.distributed.spmd`, which programs also import from here."""

import sys
from typing import Any

from torch import nn

from podling.compile.rematerialization import optimization_barrier_
from podling.runtime.devices import is_xla
from podling.spmd.sharding import mark_sharding_with_gradients
from torch_xla.distributed.fsdp.utils import (
    apply_xla_patch_to_nn_linear as apply_xla_patch_to_nn_linear,
)


class MarkShardingFunction:
    apply = staticmethod(mark_sharding_with_gradients)


class XLAPatchedLinear:
    """A plain linear layer keeps the shardings of all its input's dimensions."""

    apply = staticmethod(nn.functional.linear)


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
