"""From an ExportedProgram to a bundle. Its graph is recorded for no platform, and nothing runs."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from podling import _engine
from podling.export import bytecode, locations, padding, trees
from podling.export.bundle import (
    Convention,
    InputLocation,
    StableHLOExportOptions,
    StableHLOFunc,
    StableHLOFunctionMeta,
    StableHLOModelBundle,
    VariableType,
    signature_of,
    to_array,
)
from podling.export.interpreter import ExportError, Interpreter

_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


def _functional(program: ExportedProgram) -> ExportedProgram:
    """Ops stay whole, for their own lowerings, unless they must meet the rules of padding.py."""
    graphs = [it.graph for it in program.graph_module.modules() if isinstance(it, GraphModule)]
    pads = any(padding.concerns(node) for graph in graphs for node in graph.nodes)
    return program.run_decompositions(None if pads else {})


def _stand_in(name: str, value: Any) -> Any:
    if isinstance(value, torch.SymInt) or (
        isinstance(value, torch.Tensor) and not all(isinstance(it, int) for it in value.shape)
    ):
        raise ExportError(
            f"Cannot export {name}: it has a dynamic size, and a program's shapes are fixed. Drop "
            "dynamic_shapes, or choose the sizes with override_tracing_arguments."
        )
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        try:
            return torch.empty(value.shape, dtype=value.dtype, device="xla")
        except NotImplementedError:
            raise ExportError(f"Cannot export {name}: StableHLO has no {value.dtype}.") from None
    if not isinstance(value, bool | int | float | str | None):
        raise ExportError(f"Cannot export {name}: it is neither a dense tensor nor a plain value.")
    return value


class _Lowering:
    def __init__(self, program: ExportedProgram, options: StableHLOExportOptions) -> None:
        self._program, self._options = program, options
        self._in_spec = trees.dumps(program.call_spec.in_spec)
        self._convention = Convention()
        self._locates = options.export_node_metadata or any(
            locations.marks_in(program.graph_module)
        )
        self._results: list[torch.Tensor] = []
        # By placeholder: its location, its name for people, and what stands for it.
        self._inputs: dict[str, tuple[InputLocation, str, Any]] = {}
        self._declare_inputs()

    def _declare_inputs(self) -> None:
        program, options = self._program, self._options
        args, kwargs = options.override_tracing_arguments, options.override_tracing_kwargs
        overrides = None
        if args is not None or kwargs is not None:
            overrides = iter(
                program._graph_module_flat_inputs(tuple(args or ()), dict(kwargs or {}))
            )
        names = enumerate(trees.argument_names(self._in_spec))
        placeholders = program.graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
            value = next(overrides) if overrides else node.meta.get("val")
            if spec.kind == InputKind.USER_INPUT:
                position, name = next(names)
                location = InputLocation.input_arg(position)
                value = getattr(spec.arg, "value", value)
                if not torch.is_tensor(value):
                    self._convention.fixed_inputs.append((position, value))
            elif spec.kind in _WEIGHTS:
                location = InputLocation.parameter(name := str(spec.target))
            else:
                raise ExportError(f"Cannot export {spec.target or node.name}: it is no tensor.")
            self._inputs[node.name] = location, name, _stand_in(name, value)

    def _record(self, locate: Callable[[str], None]) -> list[torch.Tensor]:
        program, options, convention = self._program, self._options, self._convention

        def at(node: Node) -> None:
            locate(locations.of(node, options.export_node_metadata))

        interpreter = Interpreter(
            program.graph_module, options.custom_ops_allowed_in_graph, at if self._locates else None
        )
        values = interpreter.run(*(value for _, _, value in self._inputs.values()))
        nodes = program.graph.output_node().args[0]
        updates, counts = [], []
        for spec, node, value in zip(
            program.graph_signature.output_specs, nodes, values, strict=True
        ):
            if spec.kind == OutputKind.USER_INPUT_MUTATION:
                convention.updates.append(self._inputs[str(spec.target)][0])
                updates.append(value)
            elif spec.kind in (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION):
                convention.updates.append(InputLocation.parameter(str(spec.target)))
                updates.append(value)
            elif spec.kind != OutputKind.USER_OUTPUT:
                raise ExportError(f"Cannot export a result of the kind {spec.kind.name}.")
            elif torch.is_tensor(value):
                if padded := interpreter.padding.find(node.meta["val"]):
                    convention.counts.append((len(self._results), padded[0]))
                    counts.append(padded[1].real)
                self._results.append(value)
            else:
                position = len(self._results) + len(convention.fixed_outputs)
                convention.fixed_outputs.append((position, value))
        self._results += updates + counts
        return self._results

    def _weight(self, name: str) -> np.ndarray:
        program = self._program
        weight = program.state_dict.get(name, program.constants.get(name))
        if weight.is_meta:
            raise ExportError(
                f"Cannot export {name}: it is on the meta device. Load the weights, or set "
                "export_weights=False."
            )
        return to_array(weight)

    def bundle(self) -> StableHLOModelBundle:
        options, inputs = self._options, list(self._inputs.values())
        tensors = [it for it in inputs if torch.is_tensor(it[2])]
        with torch.no_grad(), torch.autocast("xla", enabled=False):
            text, used = _engine.export_function([it[2] for it in tensors], self._record)

        constants = []
        if len(tensors) in used:
            constants.append(np.zeros(2, np.uint32))
            self._convention.seed = 0
            tensors.append((InputLocation.constant(0), "seed", constants[0]))
        arguments = [tensors[i] for i in used]
        places = [location for location, _, _ in arguments]
        meta = StableHLOFunctionMeta(
            name="forward",
            stablehlo_version=bytecode.VERSION,
            input_signature=[signature_of(value) for _, _, value in arguments],
            output_signature=list(map(signature_of, self._results)),
            input_locations=places,
            unused_inputs=[
                (location, signature_of(value))
                for location, _, value in inputs
                if location.type_ == VariableType.INPUT_ARG and location not in places
            ],
            input_pytree_spec=self._in_spec,
            output_pytree_spec=trees.dumps(self._program.call_spec.out_spec),
        )
        function = StableHLOFunc(
            meta, bytecode.serialize(text, [it[1] for it in arguments]), None, self._convention
        )
        if options.include_human_readable_text:
            function.text = bytecode.to_text(function.bytecode, self._locates)
        names = [it.name for it in places if it.name and options.export_weights]
        return StableHLOModelBundle({it: self._weight(it) for it in names}, constants, [function])


def lower(program: ExportedProgram, options: StableHLOExportOptions) -> StableHLOModelBundle:
    if not isinstance(program, ExportedProgram):
        raise TypeError(
            f"Expected an ExportedProgram, but got a {type(program).__name__}. "
            "Make one with torch.export.export(model, args)."
        )
    examples = [id(it) for it in tree_leaves(program.example_inputs) if torch.is_tensor(it)]
    if len(set(examples)) < len(examples):
        warnings.warn(
            "torch.export was given one tensor for several arguments, so the program may read only "
            "one of them. If they can differ, export with a separate example for each.",
            stacklevel=3,
        )
    bytecode.require_jax()
    return _Lowering(_functional(program), options).bundle()
