"""Keeps an optimizer's state in the host's memory between steps."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from podling import _engine
from podling.runtime.devices import is_xla

_FLAG = "_podling_offloads_state"


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for param, state in optimizer.state.items():
        for value in state.values() if hasattr(param, _FLAG) else ():
            if is_xla(value) and value.dim() > 0:
                _engine.offload(value)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch._disable_dynamo(_after_step))


def offload_state(params: Iterable[torch.Tensor]) -> None:
    _watch_optimizers()
    for param in params:
        setattr(param, _FLAG, True)
