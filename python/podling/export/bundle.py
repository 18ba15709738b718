"""An export as data. docs/guide/export.md describes each field."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch


@dataclass
class StableHLOExportOptions:
    include_human_readable_text: bool = True
    override_tracing_arguments: tuple[Any, ...] | None = None
    override_tracing_kwargs: Mapping[str, Any] | None = None
    save_weights: bool = True
    inline_all_constant: bool = True
    export_weights: bool = True
    custom_ops_allowed_in_graph: set[str] = field(default_factory=set)
    export_node_metadata: bool = False


class VariableType(enum.Enum):
    INPUT_ARG = "input_arg"
    PARAMETER = "parameter"
    CONSTANT = "constant"


@dataclass
class VariableSignature:
    shape: list[int]
    dtype: str
    dynamic_dims: list[int] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.dtype}{self.shape}"


@dataclass
class InputLocation:
    type_: VariableType
    position: int = -1
    name: str = ""

    @classmethod
    def parameter(cls, name: str) -> "InputLocation":
        return cls(VariableType.PARAMETER, name=name)

    @classmethod
    def input_arg(cls, position: int) -> "InputLocation":
        return cls(VariableType.INPUT_ARG, position)

    @classmethod
    def constant(cls, position: int) -> "InputLocation":
        return cls(VariableType.CONSTANT, position)


@dataclass
class StableHLOFunctionMeta:
    name: str
    stablehlo_version: str
    input_signature: list[VariableSignature]
    output_signature: list[VariableSignature]
    input_locations: list[InputLocation]
    unused_inputs: list[tuple[InputLocation, VariableSignature]]
    input_pytree_spec: str | None = None
    output_pytree_spec: str | None = None


@dataclass
class Convention:
    """What a caller needs beyond the meta, whose fields torch-xla's readers fix."""

    # The position and the value of each leaf that is no tensor.
    fixed_inputs: list[tuple[int, Any]] = field(default_factory=list)
    fixed_outputs: list[tuple[int, Any]] = field(default_factory=list)
    seed: int | None = None  # a position among the constants
    # After the model's own results come the new values of these, and then the counts.
    updates: list[InputLocation] = field(default_factory=list)
    counts: list[tuple[int, int]] = field(default_factory=list)  # a result, and its padded dim


@dataclass
class StableHLOFunc:
    meta: StableHLOFunctionMeta
    bytecode: bytes
    text: str | None
    convention: Convention = field(default_factory=Convention)


@dataclass
class StableHLOModelBundle:
    state_dict: dict[str, Any]  # arrays, or tensors once a call has updated them
    additional_constants: list[np.ndarray]
    stablehlo_funcs: list[StableHLOFunc]


def signature_of(value: Any) -> VariableSignature:
    if isinstance(value, torch.Tensor):
        return VariableSignature(list(value.shape), str(value.dtype).removeprefix("torch."))
    if isinstance(value, np.ndarray):
        return VariableSignature(list(value.shape), value.dtype.name)
    return VariableSignature([], type(value).__name__)


# Both go through bytes, as PyTorch converts no bfloat16 or float8 to NumPy's.
def to_array(value: np.ndarray | torch.Tensor) -> np.ndarray:
    """For a tensor, a copy."""
    if isinstance(value, np.ndarray):
        return value
    copy = torch.empty(value.numel(), dtype=value.dtype, device="cpu")
    copy.view(value.shape).copy_(value.detach())
    return copy.view(torch.uint8).numpy().view(signature_of(value).dtype).reshape(value.shape)


def to_tensor(value: np.ndarray | torch.Tensor) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    tensor = torch.empty(value.size, dtype=getattr(torch, value.dtype.name), device="cpu")
    tensor.view(torch.uint8).numpy().view(value.dtype.name).reshape(value.shape)[...] = value
    return tensor.view(value.shape)
