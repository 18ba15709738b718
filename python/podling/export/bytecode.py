"""Between MLIR's text and StableHLO's portable artifacts, with the MLIR of jaxlib."""

from collections.abc import Sequence
from typing import Any

from podling.compile.jax import importing
from podling.export.bundle import StableHLOFunc, VariableSignature

# The oldest that has every op of the lowerings, so that the most readers open it.
VERSION = "1.4.0"

# torch-xla writes these for ops that XLA has and StableHLO lacks.
_BUILT_IN_CALLS = {"mhlo.erf", "mhlo.tan", "mhlo.topk"}
ELEMENTS = {
    "bool": "i1",
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"ui{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    "bfloat16": "bf16",
    "float8_e4m3fn": "f8E4M3FN",
    "float8_e5m2": "f8E5M2",
    "complex64": "complex<f32>",
    "complex128": "complex<f64>",
}


def require_jax() -> None:
    importing.require("torch_xla.stablehlo")


def _context() -> Any:
    require_jax()
    from jax._src.interpreters import mlir

    return mlir.make_ir_context()


def _deserialize(bytecode: bytes) -> Any:
    context = _context()
    from jaxlib.mlir.dialects import stablehlo

    try:
        return stablehlo.deserialize_portable_artifact(context, bytecode)
    except ValueError:
        raise ValueError(
            f"its bytecode is damaged, or is newer than StableHLO {stablehlo.get_current_version()}"
        ) from None


def serialize(text: str, names: Sequence[str] | None) -> bytes:
    """Each argument gets its name, and each op of CHLO becomes a composite."""
    with _context():
        from jax.extend.mlir import serialize_portable_artifact
        from jaxlib.mlir import ir

        from podling.export import composites

        module = ir.Module.parse(text)
        composites.build(module)
        if names is not None:
            main: Any = ir.SymbolTable(module.operation)["main"]
            main.arg_attrs = [
                ir.DictAttr.get({"jax.arg_info": ir.StringAttr.get(name)}) for name in names
            ]
        return bytes(serialize_portable_artifact(module, VERSION))


def to_text(bytecode: bytes, with_locations: bool) -> str:
    # In a local scope, a location is on its op's line, where programs search for it.
    options = {"enable_debug_info": with_locations, "use_local_scope": with_locations}
    return str(_deserialize(bytecode).operation.get_asm(**options))


def _type(signature: VariableSignature) -> str:
    return f"tensor<{'x'.join([*map(str, signature.shape), ELEMENTS[signature.dtype]])}>"


def checked_module(function: StableHLOFunc) -> Any:
    meta = function.meta
    if any(it.dynamic_dims for it in meta.input_signature):
        raise ValueError("it has dynamic dimensions, and Podling runs only fixed shapes")
    module = _deserialize(function.bytecode)
    from jaxlib.mlir import ir

    main: Any = ir.SymbolTable(module.operation)["main"]
    for types, signatures in (
        (main.type.inputs, meta.input_signature),
        (main.type.results, meta.output_signature),
    ):
        if list(map(str, types)) != list(map(_type, signatures)):
            raise ValueError("its signatures are not those of its bytecode")
    return module


def link(function: StableHLOFunc) -> int:
    """A handle for `torch.ops.podling.call`."""
    module = checked_module(function)  # a bundle need not come from `load`
    from podling.compile.jax import linking

    # A file must not choose native code of this process to run.
    if calls := sorted(linking.custom_calls(module) - _BUILT_IN_CALLS):
        raise RuntimeError(
            f"The export has the custom calls {calls}, which Podling does not serve. "
            "Run it in a runtime that does."
        )
    return linking.function_of(module).define()
