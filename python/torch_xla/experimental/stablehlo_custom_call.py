"""Activations that wait in the host's memory between the forward and the backward pass."""

import functools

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
