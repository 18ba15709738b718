"""Gives a model that was built on `meta` tensors on the device, and refuses to run it empty."""

import torch
from torch import nn

_FLAG = "_podling_unfilled"


def _tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def _require_filled(model: nn.Module, _args: object) -> None:
    tensors = _tensors(model)
    if empty := [k for k, it in tensors.items() if getattr(it, _FLAG, None) == it._version]:
        raise RuntimeError(
            f"{empty[0]} and {len(empty) - 1} more were built on meta, and have no values. Call "
            "podling.load_weights, or set them with torch.nn.init."
        )
    for key in [key for key, it in model._forward_pre_hooks.items() if it is _require_filled]:
        del model._forward_pre_hooks[key]


def note_filled(tensor: torch.Tensor) -> None:
    vars(tensor).pop(_FLAG, None)


def move_to_device(model: nn.Module) -> None:
    """In place, so that tied weights stay tied and an optimizer keeps its parameters."""
    on_meta = [it for it in _tensors(model).values() if it.is_meta]
    for tensor in on_meta:
        empty = torch.empty_like(tensor, device="xla")
        if isinstance(tensor, nn.Parameter):
            empty = nn.Parameter(empty, tensor.requires_grad)
            vars(empty).update(vars(tensor))
        torch.utils.swap_tensors(tensor, empty)
        setattr(tensor, _FLAG, tensor._version)
    model.to("xla")
    if not on_meta:
        return
    model.register_forward_pre_hook(_require_filled)
    # No file holds such buffers as a rotary embedding's frequencies. Transformers computes them.
    for owner in (it for it in model.modules() if hasattr(it, "_init_weights")):
        for module in owner.modules():
            buffers = [getattr(module, name) for name in module._non_persistent_buffers_set]
            if any(it is not None and getattr(it, _FLAG, None) == it._version for it in buffers):
                owner._init_weights(module)  # type: ignore[operator]
