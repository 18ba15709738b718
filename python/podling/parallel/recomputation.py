"""Has a block compute its activations again in the backward pass, if the plan says so."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from podling.compile import rematerialization
from podling.runtime.devices import is_xla

_aten = torch.ops.aten
_COSTLY = [
    _aten.mm.default,
    _aten.addmm.default,
    _aten.bmm.default,
    _aten._grouped_mm.default,
    _aten.convolution.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
]
# Transformers' blocks would add to these a second time.
_CACHES = {"past_key_values": None, "past_key_value": None, "layer_past": None, "use_cache": False}


class _Products(TorchDispatchMode):
    """Keeps the results of costly ops, or gives them again. Unlike PyTorch's selective checkpoint,
    it lets the other ops differ between the passes, as those that make a mask may."""

    def __init__(self, kept: dict[Any, list[Any]], is_replay: bool) -> None:
        super().__init__()
        self._kept, self._is_replay = kept, is_replay

    def __enter__(self) -> Any:
        self._next = {op: iter(results) for op, results in self._kept.items()}
        return super().__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Recording it again costs the device nothing, and moves the generator on as before.
        result = op(*args, **kwargs or {})
        if op not in self._kept:
            return result
        if self._is_replay:
            return tree_map_only(torch.Tensor, torch.clone, next(self._next[op]))
        self._kept[op].append(tree_map_only(torch.Tensor, torch.clone, result))
        return result


def _keeping_products() -> tuple[_Products, _Products]:
    kept: dict[Any, list[Any]] = {op: [] for op in _COSTLY}
    return _Products(kept, is_replay=False), _Products(kept, is_replay=True)


def has_side_effects(block: nn.Module) -> bool:
    return any(getattr(it, "track_running_stats", False) for it in block.modules())


def product_bytes(block: nn.Module, hidden: torch.Tensor) -> int:
    """About those of the results of its products, which are what "cheap" keeps."""
    element = 2 if torch.is_autocast_enabled("xla") else hidden.element_size()
    weights = [it for it in block.parameters() if it.dim() > 1]
    widths = sum(it.size(-2) for it in weights if it.dim() < 4)
    convolutions = sum(it.dim() > 3 for it in weights)
    return element * (math.prod(hidden.shape[:-1]) * widths + hidden.numel() * convolutions)


def choose(block: nn.Module, hidden: torch.Tensor, room: float) -> str:
    """The least recomputation whose activations, over all devices, take at most `room` bytes."""
    products = product_bytes(block, hidden)
    # Normalizations and activation functions keep about as much again.
    return "none" if 2 * products <= room else "cheap" if products <= room else "all"


def _forward(
    block: nn.Module,
    forward: Callable[..., Any],
    how: str,
    room: float,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    hidden = next(filter(is_xla, tree_leaves((args, kwargs))), None)
    is_training = block.training and torch.is_grad_enabled() and hidden is not None
    if not is_training or getattr(block, "gradient_checkpointing", False):
        return forward(*args, **kwargs)
    assert hidden is not None
    how = choose(block, hidden, room) if how == "auto" else how
    if how == "none":
        return forward(*args, **kwargs)
    kwargs |= {name: value for name, value in _CACHES.items() if name in kwargs}
    options = {}
    if how == "cheap":
        options["context_fn"] = _keeping_products
    return rematerialization.recomputed(forward, args, kwargs, **options)


def install(block: nn.Module, how: str, room: float) -> None:
    forward = functools.partial(_forward, block, block.forward, how, room)
    block.forward = functools.update_wrapper(forward, block.forward)
