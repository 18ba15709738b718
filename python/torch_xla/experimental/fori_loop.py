"""Loops whose bounds may be on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.while_loop import while_loop_op

from podling.compile.control.scan import scan_tensors
from podling.runtime.devices import is_xla


def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried_inputs: Sequence[Any],
    additional_inputs: Sequence[Any] | None = None,
) -> Any:
    """`torch.while_loop` without Dynamo. Both functions also get `additional_inputs`."""
    return while_loop_op(cond_fn, body_fn, tuple(carried_inputs), tuple(additional_inputs or ()))


def fori_loop(
    lower: Tensor | int, upper: Tensor | int, body_fun: Callable[..., Any], *input_value: Tensor
) -> Any:
    """Apply `body_fun` to the values `upper - lower` times. Return a spent counter, then them."""
    if torch.compiler.is_dynamo_compiling():
        return torch.compiler.disable(fori_loop)(lower, upper, body_fun, *input_value)

    def step(left: Tensor, *values: Tensor) -> tuple[Tensor, ...]:
        results = body_fun(*values)
        results = results if isinstance(results, tuple | list) else (results,)
        if len(results) != len(values):
            raise ValueError(
                f"fori_loop: the body takes {len(values)} values, but returns {len(results)}."
            )
        return left - 1, *results

    count = upper - lower
    if is_xla(count):
        return while_loop(lambda left, *_: (left > 0).reshape(()), step, (count, *input_value))
    left = torch.as_tensor(count, device=input_value[0].device if input_value else None)
    return tuple(scan_tensors("fori_loop", step, [left, *input_value], [], max(int(count), 0)))
