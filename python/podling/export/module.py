"""An export that can be called, and the functions that make one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils._pytree import tree_flatten

from podling.export import bytecode, files, lowering, trees
from podling.export.bundle import (
    InputLocation,
    StableHLOExportOptions,
    StableHLOFunc,
    StableHLOModelBundle,
    VariableSignature,
    VariableType,
    signature_of,
    to_tensor,
)
from podling.runtime.devices import is_xla
from podling_host.storage.urls import Url

_XLA = torch._C.DispatchKeySet(torch._C.DispatchKey.XLA)


def _require(name: str, value: Any, expected: VariableSignature) -> None:
    found = signature_of(value) if hasattr(value, "shape") else f"{value!r:.60}"
    if found != expected:
        raise ValueError(
            f"{name} is {found}, but the export takes {expected}. Convert or pad it, or export "
            "again with such an example."
        )


def _arguments(
    function: StableHLOFunc, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The call's leaves, checked and in the export's order."""
    meta = function.meta
    leaves, spec = tree_flatten((tuple(args), dict(kwargs)))
    given = dict(zip(trees.argument_names(trees.dumps(spec)), leaves, strict=True))
    names = trees.argument_names(meta.input_pytree_spec or trees.dumps(spec))
    if given.keys() != set(names):
        raise TypeError(
            f"The export takes {', '.join(names) or 'nothing'}, but got "
            f"{', '.join(given) or 'nothing'}. Pass arguments as they were given to torch.export."
        )
    for position, fixed in function.convention.fixed_inputs:
        value = given[names[position]]
        is_nan = isinstance(value, float) and value != value and fixed != fixed
        if hasattr(value, "__len__") != isinstance(fixed, str) or (value != fixed and not is_nan):
            raise ValueError(
                f"{names[position]} is {value!r:.60}, but it was exported as the constant "
                f"{fixed!r}. For a value that changes, export with a tensor."
            )
    for location, expected in zip(meta.input_locations, meta.input_signature, strict=True):
        if location.type_ == VariableType.INPUT_ARG:
            _require(names[location.position], given[names[location.position]], expected)
    # An input may have served only for its shape.
    for location, expected in meta.unused_inputs:
        if expected.shape:
            _require(names[location.position], given[names[location.position]], expected)
    return [given[it] for it in names]


class StableHLOGraphModule:
    """Takes tensors on any device, or NumPy's arrays, and gives xla tensors with no gradient."""

    def __init__(self, bundle: StableHLOModelBundle) -> None:
        self._bundle = bundle
        self._name_to_stablehlo = {it.meta.name: it for it in bundle.stablehlo_funcs}
        self._handles: dict[str, int] = {}
        # Each with the array that it was made from, which someone may replace in the bundle.
        self._uploads: dict[tuple[str, int, torch.device], tuple[Any, torch.Tensor]] = {}

    def _function(self, name: str | None) -> StableHLOFunc:
        known = self._name_to_stablehlo
        if name is not None and name not in known:
            raise KeyError(f"The export has no function {name!r}, only {', '.join(known)}.")
        return next(iter(known.values())) if name is None else known[name]

    def _stored(
        self, location: InputLocation, expected: VariableSignature, device: torch.device
    ) -> torch.Tensor:
        if location.type_ == VariableType.CONSTANT:
            array = self._bundle.additional_constants[location.position]
        elif location.name in self._bundle.state_dict:
            array = self._bundle.state_dict[location.name]
        else:
            raise RuntimeError(
                f"The export has no weight {location.name}. Make it with export_weights and "
                "save_weights, or put the weights into its folder data/ and load it."
            )
        key = location.name, location.position, device
        if key not in self._uploads or self._uploads[key][0] is not array:
            _require(location.name or f"constant {location.position}", array, expected)
            self._uploads[key] = array, to_tensor(array).to(device)
        return self._uploads[key][1]

    @torch.no_grad()
    def _run(self, function: StableHLOFunc, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        meta, convention = function.meta, function.convention
        leaves = _arguments(function, args, kwargs)
        if meta.name not in self._handles:
            self._handles[meta.name] = bytecode.link(function)
        device = next((it for it in leaves if is_xla(it)), torch.empty(0, device="xla")).device
        operands = []
        for location, expected in zip(meta.input_locations, meta.input_signature, strict=True):
            if location.type_ == VariableType.INPUT_ARG:
                operands.append(to_tensor(leaves[location.position]).to(device))
            elif location.type_ == VariableType.CONSTANT and location.position == convention.seed:
                operands.append(torch.randint(2**32, (2,), device=device).to(torch.uint32))
            else:
                operands.append(self._stored(location, expected, device))
        # With no operand, the dispatcher would find no device.
        results = torch.ops.podling.call.default.redispatch(
            _XLA, operands, self._handles[meta.name]
        )

        for index, dim in reversed(convention.counts):
            results[index] = results[index].narrow(dim, 0, int(results.pop()))
        for location in reversed(convention.updates):
            if location.type_ == VariableType.PARAMETER:
                self._bundle.state_dict[location.name] = results.pop()
            else:
                given = leaves[location.position]
                is_array = isinstance(given, np.ndarray)
                (torch.from_numpy(given) if is_array else given).copy_(results.pop())
        for position, value in convention.fixed_outputs:
            results.insert(position, value)
        spec = meta.output_pytree_spec
        return results if spec is None else trees.unflatten(spec, results)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(self._function(None), args, kwargs)

    def evaluate(self, method_name: str, args: Sequence[Any]) -> Any:
        return self._run(self._function(method_name), args, {})

    def get_stablehlo_bytecode(self, method_name: str | None = None) -> bytes:
        return self._function(method_name).bytecode

    def get_stablehlo_text(self, method_name: str | None = None) -> str | None:
        return self._function(method_name).text

    def save(self, directory_path: Url, options: StableHLOExportOptions | None = None) -> None:
        files.save(self._bundle, directory_path, options is None or options.save_weights)

    @classmethod
    def load(cls, directory_path: Url) -> "StableHLOGraphModule":
        return cls(files.load(directory_path))


def exported_program_to_stablehlo(
    exported_model: ExportedProgram, options: StableHLOExportOptions | None = None
) -> StableHLOGraphModule:
    """The program as portable StableHLO, with a copy of its weights."""
    return StableHLOGraphModule(lowering.lower(exported_model, options or StableHLOExportOptions()))


def save_as_stablehlo(
    exported_model: ExportedProgram,
    stablehlo_dir: Url,
    options: StableHLOExportOptions | None = None,
) -> None:
    """Write the program and its weights to a folder or a URL."""
    exported_program_to_stablehlo(exported_model, options).save(stablehlo_dir, options)


def save_torch_model_as_stablehlo(
    torchmodel: torch.nn.Module,
    args: tuple[Any, ...],
    path: Url,
    options: StableHLOExportOptions | None = None,
) -> None:
    save_as_stablehlo(torch.export.export(torchmodel, args), path, options)
