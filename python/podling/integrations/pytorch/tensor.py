"""Tensor methods that scripts for CUDA call, and that refuse where there is no GPU."""

import functools
from typing import Any

import torch

from podling.integrations import opt_in
from podling.integrations.import_hooks import patch
from podling.runtime.devices import is_xla

_PREFIX = "torch.xla."


@functools.cache
def _dtypes() -> dict[str, torch.dtype]:
    return {kind.__name__: kind.dtype for kind in torch._tensor_classes}  # type: ignore[attr-defined]


@patch("torch", "Tensor.type")
def _type(original: Any, tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    name = arguments[0] if arguments else options.get("dtype")
    is_ours = isinstance(name, str) and name.startswith(_PREFIX)
    if not (is_ours and (dtype := _dtypes().get(str(name).removeprefix(_PREFIX)))):
        return original(tensor, *arguments, **options)
    return tensor.to(tensor.device if is_xla(tensor) else "xla", dtype)


@patch("torch", "Tensor.pin_memory")
def _pin_memory(original: Any, tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
    if tensor.is_cpu and opt_in.replaces_gpu():
        return tensor.clone()  # an upload takes any memory
    return original(tensor, *arguments, **options)
