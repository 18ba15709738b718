"""What is applied to a module before it is wrapped."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import nn

from podling.compile.rematerialization import checkpoint_module as checkpoint_module


def apply_xla_patch_to_nn_linear(
    module: nn.Module, patched_function: Callable[..., Any] | None = None
) -> nn.Module:
    """Gives each `nn.Linear` the forward `patched_function(layer, input)`. Sharding needs none."""
    for layer in module.modules():
        if patched_function is not None and isinstance(layer, nn.Linear):
            layer.forward = MethodType(patched_function, layer)  # type: ignore[method-assign]
    return module


class XLAPatchedLinear:
    """A plain linear layer keeps the shardings of all its input's dimensions."""

    apply = staticmethod(nn.functional.linear)
