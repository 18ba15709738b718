"""Names a part of a model, which an export then holds as one `stablehlo.composite`."""

import uuid
from typing import Any

import torch

from torch_xla.experimental import xla_marker


@torch.compiler.assume_constant_result
def _new_id() -> str:
    return uuid.uuid4().hex


class StableHLOCompositeBuilder:
    """Make one for each use of the part, and go on with the tensors that it returns."""

    def __init__(self, name: str, attr: dict[str, Any] | None = None) -> None:
        self.name, self.attr, self.id = name, attr, _new_id()
        self._attributes = xla_marker.serialize_composite_attr(attr)

    def _mark(self, tensors: tuple[Any, ...], is_input: bool) -> Any:
        if not all(isinstance(it, torch.Tensor) for it in tensors):
            raise ValueError(f"{self.name}: only tensors can be marked, each as an argument.")
        marked = tuple(
            torch.ops.xla.mark_tensor(it, self.name, i, self.id, is_input, self._attributes)
            for i, it in enumerate(tensors)
        )
        return marked[0] if len(marked) == 1 else marked

    def mark_inputs(self, *tensors: torch.Tensor) -> Any:
        return self._mark(tensors, True)

    def mark_outputs(self, *tensors: torch.Tensor) -> Any:
        return self._mark(tensors, False)
