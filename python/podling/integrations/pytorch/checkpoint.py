"""torch.utils.checkpoint gets the barrier without which XLA would keep the activations."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from podling.compile import rematerialization
from podling.integrations.import_hooks import patch


def _is_on_device(value: Any) -> bool:
    return type(value) in (torch.Tensor, torch.nn.Parameter) and value.is_xla  # not being traced


@patch("torch.utils.checkpoint", "checkpoint")
def _checkpoint(original: Any, *arguments: Any, **options: Any) -> Any:
    if arguments and any(map(_is_on_device, tree_leaves((arguments[1:], options)))):
        return rematerialization.with_barrier(original, *arguments, **options)
    return original(*arguments, **options)
