"""An export as a TensorFlow function, and as a SavedModel. TensorFlow is imported on first use."""

import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any

import torch

from podling.export.bundle import (
    InputLocation,
    StableHLOFunc,
    StableHLOModelBundle,
    VariableType,
    to_array,
)
from podling.export.module import StableHLOGraphModule, exported_program_to_stablehlo

SERVING_KEY = "serving_default"
# Of XlaCallModule. Later ones tie a module to the platforms that it lists.
_CALL_VERSION = 5


def _tensorflow() -> Any:
    try:
        import tensorflow
    except ModuleNotFoundError as error:
        if error.name != "tensorflow":
            raise
        raise ModuleNotFoundError(
            "tf_saved_model_integration needs TensorFlow. Run: pip install tensorflow-cpu",
            name="tensorflow",
        ) from None
    return tensorflow


def _function(program: StableHLOGraphModule) -> StableHLOFunc:
    if not isinstance(program, StableHLOGraphModule):
        raise TypeError(
            f"Expected a StableHLOGraphModule, but got a {type(program).__name__}. "
            "Make one with exported_program_to_stablehlo."
        )
    return program._function(None)


def _input_specs(function: StableHLOFunc) -> dict[int, Any]:
    """By position among the leaves. Those that are text or None are no arguments."""
    tf, meta = _tensorflow(), function.meta
    fixed, specs = dict(function.convention.fixed_inputs), {}
    used = zip(meta.input_locations, meta.input_signature, strict=True)
    for location, signature in (*used, *meta.unused_inputs):
        position = location.position
        if location.type_ != VariableType.INPUT_ARG or isinstance(
            fixed.get(position, 0), str | None
        ):
            continue
        # An export of PyTorch/XLA's has only the type of a Python number.
        dtype = {"int": "int32", "float": "float32"}.get(signature.dtype, signature.dtype)
        dtype = tf.constant(fixed[position]).dtype if position in fixed else dtype
        specs[position] = tf.TensorSpec(signature.shape, dtype, f"args_{position}")
    return dict(sorted(specs.items()))


def _weights(function: StableHLOFunc, bundle: StableHLOModelBundle) -> dict[str, Any]:
    names = [it.name for it in function.meta.input_locations if it.name]
    if missing := [it for it in names if it not in bundle.state_dict]:
        raise RuntimeError(
            f"The export has no weight {missing[0]}. Make it with export_weights and save_weights."
        )
    return {k: to_array(v) if torch.is_tensor(v) else v for k, v in bundle.state_dict.items()}


def _variable(name: str, value: Any) -> Any:
    tf = _tensorflow()
    if isinstance(value, tf.Variable):
        return value
    return tf.Variable(value, trainable=False, name=re.sub(r"^_|[^\w.]", ".", name, flags=re.A))


def make_tf_function(
    stablehlo_program: StableHLOGraphModule, bundle: StableHLOModelBundle | None = None
) -> Callable[..., list[Any]]:
    """A function from the leaves of the arguments to a list of tensors, for `tf.function`. The
    weights are those of `bundle`, which may hold TensorFlow's variables."""
    tf, function = _tensorflow(), _function(stablehlo_program)
    from tensorflow.compiler.tf2xla.python import xla

    meta, convention, specs = function.meta, function.convention, _input_specs(function)
    bundle = bundle or stablehlo_program._bundle
    weights, constants = _weights(function, bundle), bundle.additional_constants
    for name in weights.keys() & {it.name for it in convention.updates}:
        weights[name] = _variable(name, weights[name])

    def operand(location: InputLocation, given: dict[int, Any]) -> Any:
        if location.type_ == VariableType.INPUT_ARG:
            return given[location.position]
        if location.type_ == VariableType.PARAMETER:
            return weights[location.name]
        if location.position == convention.seed:
            return tf.cast(tf.random.uniform([2], maxval=2**32, dtype=tf.int64), tf.uint32)
        return constants[location.position]

    def forward(*args: Any) -> list[Any]:
        if len(args) != len(specs):
            raise TypeError(f"The export takes {len(specs)} arguments, but got {len(args)}.")
        given = {
            position: tf.ensure_shape(tf.convert_to_tensor(it, spec.dtype), spec.shape)
            for (position, spec), it in zip(specs.items(), args, strict=True)
        }
        for position, value in convention.fixed_inputs:
            if position in given and value == value:
                message = f"args_{position} was exported as the constant {value!r}."
                tf.debugging.assert_equal(given[position], value, message)
        results = list(
            xla.call_module(
                [operand(it, given) for it in meta.input_locations],
                version=_CALL_VERSION,
                module=function.bytecode,
                Tout=[it.dtype for it in meta.output_signature],
                Sout=[it.shape for it in meta.output_signature],
            )
        )
        for index, dim in reversed(convention.counts):
            results[index] = tf.gather(results[index], tf.range(results.pop()), axis=dim)
        first = len(results) - len(convention.updates)
        for location, value in zip(convention.updates, results[first:], strict=True):
            if location.name in weights:
                weights[location.name].assign(value)
        # TensorFlow's tensors cannot be written to, so an input's new value stays a result.
        updates = zip(convention.updates, results[first:], strict=True)
        return results[:first] + [value for location, value in updates if not location.name]

    return forward


def save_stablehlo_graph_as_tf(
    stablehlo_program: StableHLOGraphModule,
    path: str | os.PathLike[str],
    serving_key: str = SERVING_KEY,
    function_alias: str = "",
) -> None:
    """Write a SavedModel, whose function is `f` and also the signature `serving_key`."""
    tf, function = _tensorflow(), _function(stablehlo_program)
    bundle, model = stablehlo_program._bundle, tf.Module()
    # As constants, the weights would have to fit the 2 GB of a protocol buffer.
    variables = {name: _variable(name, it) for name, it in _weights(function, bundle).items()}
    model._variables = list(variables.values())
    model.f = tf.function(
        make_tf_function(stablehlo_program, dataclasses.replace(bundle, state_dict=variables)),
        input_signature=list(_input_specs(function).values()),
        autograph=False,
    )
    aliases = {function_alias: model.f} if function_alias else None
    tf.saved_model.save(
        model,
        os.fspath(path),
        {serving_key: model.f.get_concrete_function()},
        tf.saved_model.SaveOptions(function_aliases=aliases),
    )


def save_torch_module_as_tf_saved_model(
    torch_model: torch.nn.Module,
    args: tuple[Any, ...],
    saved_model_dir: str | os.PathLike[str],
    dynamic_shapes: Any = None,
    serving_key: str = SERVING_KEY,
    function_alias: str = "",
) -> None:
    _tensorflow()  # before the export, which may take long
    program = torch.export.export(torch_model, args, dynamic_shapes=dynamic_shapes)
    module = exported_program_to_stablehlo(program)
    save_stablehlo_graph_as_tf(module, saved_model_dir, serving_key, function_alias)
