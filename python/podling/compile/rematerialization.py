"""Compiler barriers, and the activation checkpointing that needs them.

XLA merges equal computations. Without a barrier it would take a recomputation for the forward
pass, and keep the very activations that checkpointing is meant to drop.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from podling import _engine
from podling.runtime.devices import is_xla, require_xla

Module = TypeVar("Module", bound=nn.Module)


def _barrier(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    # `data` has its own version counter, and a barrier changes no value that autograd has saved.
    return list(torch.ops.podling.optimization_barrier([tensor.data for tensor in tensors]))


def _overwrite(tensors: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for tensor, value in zip(tensors, values, strict=False):
        # An expanded view repeats elements, which can be written only once.
        once = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor.data[once].copy_(value[once])


def optimization_barrier_(tensors: Sequence[torch.Tensor]) -> None:
    """XLA computes all of `tensors` before anything that uses one, and merges nothing across."""
    listed = [tensors] if torch.is_tensor(tensors) else list(tensors)
    require_xla("optimization_barrier_", *listed)
    if listed:
        _overwrite(listed, _barrier(listed))


class _StraightThrough(torch.autograd.Function):
    """Gives an equal value the place of `x` in the graph."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, value: list[torch.Tensor]) -> torch.Tensor:
        return value[0]

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return grad, None


class _Recomputed:
    """Calls a function, and the second time behind a barrier that awaits the backward pass."""

    def __init__(
        self, function: Callable[..., Any], is_packed: bool = False, offloads: bool = False
    ) -> None:
        self._function, self._is_packed, self._offloads = function, is_packed, offloads
        self._on_host: torch.Tensor | None = None  # the first tensor among the arguments
        self._calls = 0
        self._gradients: list[torch.Tensor] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._calls += 1
        if self._calls > 1:
            # Selective checkpointing expects just the ops of the first call.
            with _disable_current_modes():
                args, kwargs = self._fence((args, kwargs))
        elif self._offloads:
            first = next(filter(is_xla, tree_leaves((args, kwargs))))
            self._on_host = torch.ops.podling.place(first.detach(), True)
        if self._is_packed:
            args, kwargs = args
        return self._function(*args, **kwargs)

    def note_gradient(self, grad: torch.Tensor) -> None:
        if self._calls == 1 and is_xla(grad):
            self._gradients = [grad]

    def _fence(self, arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        places = [i for i, leaf in enumerate(leaves) if is_xla(leaf)]
        gradients, self._gradients = self._gradients, []
        if not places:
            return arguments
        # Sharded weights pass it too, or their gathered copies would last from the forward pass.
        owner = getattr(self._function, "func", self._function)  # Transformers passes a partial
        owner = getattr(owner, "__self__", owner)
        weights = owner.parameters() if isinstance(owner, nn.Module) else ()
        sharded = [weight for weight in weights if _engine.sharding_of(weight)]
        given = [leaves[i] for i in places]
        if self._on_host is not None:
            given[0] = torch.ops.podling.place(self._on_host, False)
            self._on_host = None  # a tensor that is held stays on the device
        fenced = _barrier([*given, *sharded, *gradients])
        for i, value in zip(places, fenced, strict=False):
            leaves[i] = _StraightThrough.apply(leaves[i], [value])
        _overwrite(sharded, fenced[len(places) :])
        return tree_unflatten(leaves, structure)


def with_barrier(
    checkpoint: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """Calls PyTorch's `checkpoint`, with a recomputation that XLA cannot optimize away."""
    recomputed = function if isinstance(function, _Recomputed) else _Recomputed(function)
    outputs = checkpoint(recomputed, *args, **options)
    for output in tree_leaves(outputs):
        if is_xla(output) and output.grad_fn is not None:
            output.register_hook(recomputed.note_gradient)
    return outputs


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=use_reentrant, **kwargs)


def recomputed(
    forward: Callable[..., Any], args: Any, kwargs: Any, offloads: bool = False, **options: Any
) -> Any:
    """The arguments are packed, so that no keyword is taken for an option of `checkpoint`."""
    packed = _Recomputed(forward, is_packed=True, offloads=offloads)
    return checkpoint(packed, args, kwargs, use_reentrant=False, **options)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return recomputed(forward, args, kwargs)


def checkpoint_module(module: Module) -> Module:
    """Make `module` recompute its activations in the backward pass, and return it."""
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"checkpoint_module: expected a Module, but got {type(module).__name__}. "
            "For a function, call torch_xla.utils.checkpoint.checkpoint."
        )
    forward = functools.partial(_checkpointed, module.forward)
    module.forward = functools.update_wrapper(forward, module.forward)
    return module
