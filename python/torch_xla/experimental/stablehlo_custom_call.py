"""Custom calls, and activations that wait in the host's memory for the backward pass."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from podling.runtime.devices import require_xla

_library = torch.library.Library("xla", "FRAGMENT")


def _place(name: str, t: torch.Tensor) -> torch.Tensor:
    require_xla(name, t)
    return torch.ops.podling.place(t, name == "place_to_host")


for _name in ("place_to_host", "place_to_device"):
    _library.define(f"{_name}(Tensor t) -> Tensor")
    _library.impl(_name, functools.partial(_place, _name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"xla::{_name}", lambda t: t.new_empty(t.shape), lib=_library)
    torch.library.register_autograd(f"xla::{_name}", lambda _, grad: grad, lib=_library)


def place_to_host(t: torch.Tensor) -> torch.Tensor:
    """`t`, in the host's memory if its only use is `place_to_device` in the same step."""
    return torch.ops.xla.place_to_host(t)


def place_to_device(t: torch.Tensor) -> torch.Tensor:
    return torch.ops.xla.place_to_device(t)


def stablehlo_custom_call(
    args: Sequence[torch.Tensor],
    call_target: str,
    output_shapes: Sequence[Sequence[int]],
    output_dtypes: Sequence[torch.dtype],
    has_side_effect: bool = False,
    backend_config: str = "",
    api_version: int = 0,
    frontend_attributes: Mapping[str, str] | None = None,
) -> Any:
    """Calls a target that the device's compiler or runtime has."""
    require_xla("stablehlo_custom_call", *args)
    if has_side_effect or frontend_attributes or api_version not in (0, 2):
        raise NotImplementedError(
            "stablehlo_custom_call: a call has api_version 2, no side effect and no "
            "frontend_attributes. To move a tensor, use place_to_host and place_to_device."
        )
    declared = zip(output_shapes, output_dtypes, strict=True)
    like = [args[0].new_empty(shape, dtype=dtype) for shape, dtype in declared]
    operands = [it.detach() for it in args]
    found = torch.ops.podling.custom_call(operands, call_target, backend_config, like)
    return found[0] if len(found) == 1 else found
