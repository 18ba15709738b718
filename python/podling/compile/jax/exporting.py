"""Lowers a JAX function for a target, with no device of that kind."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import config
from jax._src.interpreters import mlir
from jax._src.pallas import pallas_call

from podling.compile.jax import linking
from podling.compile.jax.linking import Function
from podling.compile.jax.targets import Target
from podling.job import topology
from podling.runtime import ranks

# Calls of LAPACK and of CUDA's libraries, whose handlers only jaxlib's own runtime has.
_JAXLIB_CALLS = ("lapack_", "blas_", "cu")


def _interpret(context: Any, *operands: Any, interpret: Any, **parameters: Any) -> Any:
    return pallas_call._pallas_call_lowering(context, *operands, interpret=True, **parameters)


@contextlib.contextmanager
def tracing_for(target: Target) -> Iterator[None]:
    """Answers a kernel that asks which TPU it is on."""
    device = jax.sharding.AbstractDevice(target.tpu_kind, target.tpu_cores, "tpu")
    with (
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=device)),
        # A Mosaic kernel holds its source lines. Callers and folders would differ between hosts.
        config.include_full_tracebacks_in_locations(False),
        config.hlo_source_file_canonicalization_regex(".*/"),
    ):
        yield


def _module(function: Any, operands: Sequence[Any], platform: str, target: Target) -> Any:
    rules = None if target.runs_mosaic else ((pallas_call.pallas_call_p, _interpret),)
    exported = jax.export.export(
        function,
        platforms=[platform],
        # The check is for functions that are stored, and run by a later compiler.
        disabled_checks=[jax.export.DisabledSafetyCheck.custom_call("ALL")],
        _override_lowering_rules=rules,
    )(*operands)
    if exported.ordered_effects or exported.unordered_effects:
        raise NotImplementedError(
            "A JAX function inside a step can have no effects, but this one has "
            f"{[*exported.ordered_effects, *exported.unordered_effects]}. Remove its callbacks."
        )
    if exported.nr_devices not in (1, topology.count() if ranks.is_spmd() else 1):
        raise NotImplementedError(
            "A JAX function inside a step can use a mesh only under SPMD, and with all devices. "
            "Make it with Mesh.get_jax_mesh()."
        )
    with mlir.make_ir_context():
        return exported.mlir_module(serialized=False)


def export(function: Callable[..., Any], operands: Sequence[Any], target: Target) -> Function:
    """`function` takes an array for each `jax.ShapeDtypeStruct`, and returns a list of arrays."""
    # A new object, so that JAX has no earlier trace of it and its side effects happen.
    jitted = jax.jit(functools.partial(function), keep_unused=True)
    with tracing_for(target):
        module = _module(jitted, operands, target.platform, target)
        if any(name.startswith(_JAXLIB_CALLS) for name in linking.custom_calls(module)):
            module = _module(jitted, operands, "tpu", target)  # whose rules need no library
    return linking.function_of(module)
