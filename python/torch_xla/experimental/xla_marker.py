"""Importing this defines `torch.ops.xla.mark_tensor`, the boundary of a composite in an export."""

import json
from typing import Any

import torch

from torch_xla._ops import library

library.define(
    "mark_tensor(Tensor x, str name, int pos, str id, bool is_input, str? attr=None) -> Tensor"
)
library.impl("mark_tensor", lambda x, *_: x.clone(), "CompositeExplicitAutograd")
torch.library.register_autograd(
    "xla::mark_tensor",
    lambda ctx, grad: (grad, *[None] * (len(ctx.needs_input_grad) - 1)),
    lib=library,
)
mark_tensor = torch.ops.xla.mark_tensor


def _is_attribute(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return set(map(type, value)) in ({bool}, {int}, {float}, set())
    return isinstance(value, str | int | float)


@torch.compiler.assume_constant_result
def serialize_composite_attr(attr: dict[str, Any] | None) -> str | None:
    if attr is None:
        return None
    if not isinstance(attr, dict) or not all(
        isinstance(name, str) and _is_attribute(value) for name, value in attr.items()
    ):
        raise ValueError(
            "A composite's attr must be a dict from names to text, numbers, or lists of one type "
            f"of number, but is {attr!r}."
        )
    return json.dumps(attr)


@torch.compiler.assume_constant_result
def deserialize_composite_attr(attr: str | None) -> dict[str, Any] | None:
    return None if attr is None else dict(json.loads(attr))
