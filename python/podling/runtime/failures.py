"""The host's part in undoing a failed step. The engine undoes what is on the device."""

import gc
import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import torch

from podling import _engine
from podling.runtime.devices import is_xla
from podling.runtime.steps import Position, drop_closures_after


@dataclass
class _OptimizerStep:
    """An optimizer's state before a step: its keys and counters, and none of its memory."""

    optimizer: weakref.ref[torch.optim.Optimizer]
    state_id: int
    counters: dict[int, dict[Any, Any]]
    end: Position | None = None

    def undo(self) -> None:
        optimizer = self.optimizer()
        if optimizer is None or id(optimizer.state) != self.state_id:
            return
        for parameter, state in list(optimizer.state.items()):
            if not is_xla(parameter):
                continue
            before = self.counters.get(id(parameter))
            if before is None:
                del optimizer.state[parameter]
                continue
            for key in state.keys() - before.keys():
                del state[key]
            for key, value in before.items():
                if value is None:
                    continue
                if isinstance(state.get(key), torch.Tensor):
                    state[key].fill_(value)
                else:
                    state[key] = value


# By device, oldest first, for as long as a failure could undo them.
_open_steps: defaultdict[int, deque[_OptimizerStep]] = defaultdict(deque)
_lock = threading.Lock()


def _device_of(optimizer: torch.optim.Optimizer) -> int | None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if is_xla(parameter):
                return int(parameter.get_device())
    return None


def before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    device = _device_of(optimizer) if _engine.started() else None
    if device is None:
        return
    first_open = _engine.begin_optimizer_step(device)
    state = optimizer.state  # a wrapper's may be any mapping
    counters = _engine.counters_of(state if isinstance(state, dict) else dict(state))
    with _lock:
        steps = _open_steps[device]
        while steps and (steps[0].end is None or steps[0].end[0] < first_open):
            steps.popleft()
        steps.append(_OptimizerStep(weakref.ref(optimizer), id(state), counters))


def after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    _engine.end_optimizer_step()
    with _lock:
        for device, steps in _open_steps.items():
            if steps and steps[-1].end is None and steps[-1].optimizer() is optimizer:
                steps[-1].end = _engine.position(device)


def _drop_failed_gradients() -> None:
    """Had the op raised, there would have been no backward pass to make them."""
    for it in gc.get_objects():
        is_tensor = issubclass(type(it), torch.nn.Parameter) or type(it) is torch.Tensor
        gradient = it.grad if is_tensor and it.is_xla and it.is_leaf else None
        if type(gradient) is torch.Tensor and _engine.has_failed(gradient):
            it.grad = None


def undo(device: int, tape: int, op: int) -> None:
    """Nothing that was recorded from this place on has changed a tensor of the device."""
    with _lock:
        steps = _open_steps.pop(device, deque())
    for step in reversed(steps):
        if step.end is None or step.end > (tape, op):
            step.undo()
    drop_closures_after((tape, op))
    _drop_failed_gradients()
