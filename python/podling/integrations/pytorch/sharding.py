"""Weights stay split through the functions that give them other memory."""

from collections.abc import Iterable
from typing import Any

import torch

from podling import _engine
from podling.integrations.import_hooks import patch
from podling.runtime import ranks


@patch("torch.utils", "swap_tensors")
def _swap_tensors(original: Any, t1: torch.Tensor, t2: torch.Tensor) -> None:
    marks = [(it, _engine.take_mark(it)) for it in (t1, t2)] if ranks.is_spmd() else []
    try:
        original(t1, t2)
    finally:
        for tensor, mark in marks:
            _engine.give_mark(tensor, tensor, mark)


@patch("torch.nn.utils.convert_parameters", "vector_to_parameters")
def _vector_to_parameters(
    original: Any, vec: torch.Tensor, parameters: Iterable[torch.Tensor]
) -> None:
    """It makes them views of the vector, which cannot be split. Marked ones get copies."""
    if not ranks.is_spmd():
        return original(vec, parameters)
    pairs = [(it, it.new_empty(it.shape) if _engine.sharding_of(it) else it) for it in parameters]
    original(vec, [view for _, view in pairs])
    for param, view in pairs:
        if view is not param:
            param.data = view.clone()
