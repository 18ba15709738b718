"""Has a block compute its activations again in the backward pass, if the plan says so."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from podling import _engine
from podling.compile import rematerialization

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


class _Products(TorchDispatchMode):
    """Keeps the results of costly ops, or gives them again. Unlike PyTorch's selective checkpoint,
    it lets the other ops differ between the passes, as those that make a mask may."""

    def __init__(self, kept: dict[Any, list[Any]], is_replay: bool, offloads: bool) -> None:
        super().__init__()
        self._kept, self._is_replay = kept, is_replay
        self._copy = (
            (lambda x: torch.ops.podling.place(x, not is_replay)) if offloads else torch.clone
        )

    def __enter__(self) -> Any:
        self._next = {op: iter(results) for op, results in self._kept.items()}
        self._tracer = _engine.Tracer.innermost()
        return super().__enter__()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # Recording it again costs the device nothing, and moves the generator on as before.
        result = op(*args, **kwargs or {})
        # Nothing can leave the body of a loop or a branch.
        if op not in self._kept or _engine.Tracer.innermost() is not self._tracer:
            return result
        if self._is_replay:
            return tree_map_only(torch.Tensor, self._copy, next(self._next[op]))
        self._kept[op].append(tree_map_only(torch.Tensor, self._copy, result))
        return result


def _keeping_products(offloads: bool) -> tuple[_Products, _Products]:
    kept: dict[Any, list[Any]] = {op: [] for op in _COSTLY}
    return _Products(kept, False, offloads), _Products(kept, True, offloads)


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


def call(forward: Callable[..., Any], args: Any, kwargs: Any, how: str, offloads: bool) -> Any:
    """With `offloads`, what it keeps for the backward pass waits in the host's memory."""
    options = {"context_fn": functools.partial(_keeping_products, offloads)}
    return rematerialization.recomputed(
        forward, args, kwargs, offloads, **options if how == "cheap" else {}
    )
