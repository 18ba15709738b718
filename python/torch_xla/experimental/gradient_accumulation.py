"""The forward and backward passes of several microbatches, as one loop."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from podling.compile.control.body import begin_forward_pass
from podling.compile.control.scan import scan_tensors


def _count(iterable_tensors: Sequence[Tensor]) -> int:
    if not len(iterable_tensors):
        raise ValueError("gradient_accumulation: iterable_tensors cannot be empty.")
    for i, tensor in enumerate(iterable_tensors):
        problem = None
        if not isinstance(tensor, Tensor):
            problem = "is not a tensor"
        elif not tensor.numel():
            problem = "is empty"
        elif not tensor.dim() or len(tensor) != len(iterable_tensors[0]):
            problem = "has inconsistent first dimension, which counts the microbatches"
        if problem:
            raise ValueError(f"gradient_accumulation: Element {i} of iterable_tensors {problem}.")
    return len(iterable_tensors[0])


def gradient_accumulation(
    train_step: Callable[..., Any],
    iterable_tensors: Sequence[Tensor],
    model: torch.nn.Module,
    *carried_tensors: Tensor,
) -> Any:
    """Call `train_step` with each row of `iterable_tensors` and then the carried tensors. It gives
    a loss, or that and the next carried tensors. Add the gradients of the mean loss to the model's,
    and return that loss, with any carried tensors."""
    if torch.compiler.is_dynamo_compiling():
        call = torch.compiler.disable(gradient_accumulation)
        return call(train_step, iterable_tensors, model, *carried_tensors)
    count, carried = _count(iterable_tensors), len(carried_tensors)

    @torch.enable_grad()
    def step(total: Tensor, *tensors: Tensor) -> list[Tensor]:
        result = train_step(*tensors[carried:], *tensors[:carried])
        loss, *rest = result if isinstance(result, tuple | list) else (result,)
        if len(rest) != carried:
            raise ValueError(
                f"gradient_accumulation: train_step must return a loss and {carried} carried "
                f"tensors, but returns {len(rest)} of those."
            )
        loss = loss / count
        with torch.autocast("xla", enabled=False):
            loss.backward()
        return [total + loss.detach().reshape(()), *(x.detach() for x in rest)]

    begin_forward_pass()
    # The loop adds to these in place. One that it does not reach is taken away again.
    fresh = [it for it in model.parameters() if it.requires_grad and it.grad is None]
    unreached = dict.fromkeys(fresh)
    hooks = [
        it.register_post_accumulate_grad_hook(lambda x: unreached.pop(x, None)) for it in fresh
    ]
    try:
        for parameter in fresh:
            parameter.grad = torch.zeros_like(parameter)
        with torch.no_grad():
            init = [torch.zeros((), device=iterable_tensors[0].device), *carried_tensors]
            rows = [x.detach() for x in iterable_tensors]
            results = scan_tensors("gradient_accumulation", step, init, rows, count)
    except BaseException:
        unreached = dict.fromkeys(fresh)
        raise
    finally:
        for hook in hooks:
            hook.remove()
        for parameter in unreached:
            parameter.grad = None
    return tuple(results) if carried else results[0]
