"""`use_spmd(auto=True)`: each model gets the plan when it is first called."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from podling import _engine
from podling.parallel import parallelize
from podling.runtime import ranks
from podling.runtime.devices import is_xla

_optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()


def _before_forward(module: nn.Module, args: Any) -> Any:
    if torch.compiler.is_compiling() or module in parallelize.applied:
        return None
    params = list(module.parameters())
    if not params or not all(map(is_xla, params)):
        return None
    plan = parallelize.given_plan()
    if parallelize.applied:  # the plan names the first model, and this may be its teacher
        recompute = plan.recompute if isinstance(plan.recompute, str) else "auto"
        plan = dataclasses.replace(plan, parameters=None, recompute=recompute)
    # The model's own hook runs only from its next call on.
    return parallelize.apply(module, plan).pin_batch(module, args, {})[0]


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """State that was loaded before the model had its plan would stay whole on every device."""
    if optimizer in _optimizers:
        return
    _optimizers.add(optimizer)
    for param, state in optimizer.state.items():
        if is_xla(param) and (sharding := _engine.sharding_of(param)):
            for value in state.values():
                if is_xla(value) and value.shape == param.shape:
                    _engine.mark_sharding(value, sharding)


@functools.cache
def _watch_models() -> None:
    register_module_forward_pre_hook(_before_forward)
    register_optimizer_step_pre_hook(torch._disable_dynamo(_before_step))


def use_spmd(auto: bool = False) -> None:
    """Put all devices behind xla:0. With `auto`, models are split as by `podling.parallelize`."""
    ranks.use_spmd()
    if auto:
        _watch_models()
