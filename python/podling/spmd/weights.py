"""A weight's mark passes to its gradients, and to the tensor that takes its place in a module."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.modules import module as modules

from podling import _engine


def _shard_gradient(param: torch.Tensor) -> None:
    sharding, grad = _engine.sharding_of(param), param.grad
    if sharding and grad is not None and _engine.sharding_of(grad) is not sharding:
        _engine.mark_sharding(grad, sharding)


def shard_gradient_as_it_comes(tensor: torch.Tensor) -> None:
    if tensor.is_leaf and tensor.requires_grad:
        if _shard_gradient not in (tensor._post_accumulate_grad_hooks or {}).values():
            tensor.register_post_accumulate_grad_hook(_shard_gradient)
        _shard_gradient(tensor)


def shard_accumulated_gradients(outputs: Sequence[Any]) -> None:
    """After a backward pass, for weights with no hook: copies, and those marked while frozen."""
    # The other leaves of a reentrant checkpoint's pass are activations.
    is_nested = torch._C._current_graph_task_id() != -1
    for leaf in _engine.marked_leaves(list(filter(torch.is_tensor, outputs))):
        if isinstance(leaf, torch.nn.Parameter) or not is_nested:
            _shard_gradient(leaf)


def _unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    while torch._C._functorch.is_gradtrackingtensor(tensor):  # of torch.func.grad
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def sharded_like(gradient: torch.Tensor | None, weight: Any) -> torch.Tensor | None:
    """For a result of `autograd.grad`, which may be another's gradient too."""
    if gradient is None or not (torch.is_tensor(weight) and weight.is_leaf):
        return gradient
    sharding = _engine.sharding_of(_unwrapped(weight))
    if sharding and _engine.can_be_marked(_unwrapped(gradient)):
        gradient = gradient.clone()
        _engine.mark_sharding(_unwrapped(gradient), sharding)
    return gradient


def _replace(kind: str, module: torch.nn.Module, name: str, new: torch.Tensor | None) -> None:
    if torch.compiler.is_dynamo_compiling() or new is None:
        return
    if (old := getattr(module, kind).get(name)) is not None:
        _engine.give_mark(new, new, _engine.take_mark(old))


@functools.cache
def watch_replacements() -> None:
    """Such as those of `load_state_dict(assign=True)`."""
    modules.register_module_parameter_registration_hook(functools.partial(_replace, "_parameters"))
    modules.register_module_buffer_registration_hook(functools.partial(_replace, "_buffers"))
