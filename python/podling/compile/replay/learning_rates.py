"""Keeps an optimizer's step counts and learning rates on the device, where a replay finds them."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import optim

from podling.runtime.devices import is_wrapper, is_xla

Group = dict[str, Any]

_FUSED = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad)
_CAPTURABLE = (optim.Adadelta, optim.Adamax, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop)


def _device_option(optimizer: optim.Optimizer, group: Group) -> str | None:
    """The option under which its step keeps no number on the host."""
    if group.get("differentiable") or not group["params"]:
        return None
    if not all(is_xla(param) and param.is_floating_point() for param in group["params"]):
        return None
    if any(map(is_wrapper, group["params"])):
        return None
    kind = type(optimizer)
    return "fused" if kind in _FUSED else "capturable" if kind in _CAPTURABLE else None


def prepare(optimizer: optim.Optimizer) -> bool:
    """Switch it to that form. Tells whether anything had to change."""
    changed = False
    for group in optimizer.param_groups:
        form = _device_option(optimizer, group)
        if form is None:
            continue
        if not group[form]:
            group |= {"fused": True, "foreach": None} if form == "fused" else {form: True}
            changed = True
        for param in group["params"]:
            state = optimizer.state.get(param, {})
            for name in ("step", "mu_product"):
                if name in state and not is_xla(state[name]):
                    state[name] = state[name].to(param.device)
                    changed = True
    return changed


class LearningRate:
    """One group's learning rate, and a tensor that stands for it within the optimizer's step."""

    def __init__(self, optimizer: optim.Optimizer, group: Group) -> None:
        self.optimizer, self.group = optimizer, group
        self.tensor: torch.Tensor | None = None
        self._held: float | None = None
        # Rprop's only starts its state.
        if _device_option(optimizer, group) and not isinstance(optimizer, optim.Rprop):
            params = group["params"]
            is_double = any(param.dtype == torch.float64 for param in params)
            dtype = torch.float64 if is_double else torch.float32
            self.tensor = torch.empty((), dtype=dtype, device=params[0].device)

    def refresh(self) -> Any:
        """Bring the tensor up to date, and give the rate."""
        rate = self.group.get("lr")
        if rate is None or is_xla(rate):
            return rate
        rate = float(rate)
        if self.tensor is not None and rate != self._held:
            self.tensor.copy_(torch.scalar_tensor(rate, dtype=self.tensor.dtype))
            self._held = rate
        return rate


@contextlib.contextmanager
def as_tensors(rates: Sequence[LearningRate]) -> Iterator[None]:
    """Within this, each optimizer's step sees the tensors, unless its rate has changed since."""
    numbers: dict[LearningRate, Any] = {}

    def swap_in(optimizer: optim.Optimizer, *_: Any) -> None:
        for rate in rates:
            number = rate.group.get("lr")
            is_current = not is_xla(number) and number == rate._held
            if rate.optimizer is optimizer and rate.tensor is not None and is_current:
                numbers[rate], rate.group["lr"] = number, rate.tensor

    def swap_out(*_: Any) -> None:
        while numbers:
            rate, rate.group["lr"] = numbers.popitem()

    with contextlib.ExitStack() as stack:
        stack.callback(swap_out)
        for optimizer in dict.fromkeys(rate.optimizer for rate in rates):
            stack.enter_context(optimizer.register_step_pre_hook(swap_in))
            stack.enter_context(optimizer.register_step_post_hook(swap_out))
        yield
