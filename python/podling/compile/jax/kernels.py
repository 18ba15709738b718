"""The TPU kernels that the engine asks for while it lowers a program."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from podling.compile.jax import importing, targets
from podling.compile.jax.targets import Target

if TYPE_CHECKING:
    from podling.compile.jax.linking import Function

Type = tuple[str, Sequence[int]]
Options = Mapping[str, Any]  # numbers, with 0 or 1 for a flag

_DTYPES = {"bf16": "bfloat16", "f32": "float32", "i32": "int32", "i1": "bool"}
_LANES = 128
_LARGEST_HEAD = 256
_FIRST_GENERATION = 4


def unsupported_reason(name: str, operands: Sequence[Type], target: Target) -> str | None:
    """Why the kernel cannot take this call. It does not import JAX."""
    is_attention = name.startswith("attention")
    kernel = "splash attention" if is_attention else "megablox"
    dtypes = sorted({dtype for dtype, _ in operands[: 3 if is_attention else 2]})
    if target.tpu_generation < _FIRST_GENERATION:
        return f"{kernel} needs a TPU v{_FIRST_GENERATION} or later"
    if dtypes not in (["bf16"], ["f32"]):
        return f"{kernel} takes bf16 or f32, not {' with '.join(dtypes)}"
    if any(0 in shape for _, shape in operands):
        return "an operand is empty"
    if is_attention:
        for _, (_, _, length, features) in operands[:3]:
            if length % _LANES:
                return f"the length {length} is no multiple of {_LANES}"
            if features > _LARGEST_HEAD:
                return f"the head size {features} is over {_LARGEST_HEAD}"
    if not importing.is_installed():
        return f"{kernel} needs JAX, which is not installed"
    return None


def _function(name: str, options: Options, generation: int) -> Callable[..., list[Any]]:
    if name in ("attention", "attention_backward"):
        from podling.compile.jax.splash import Splash

        splash = Splash(generation, **options)
        return splash.forward if name == "attention" else splash.backward
    from podling.compile.jax import megablox

    if name == "grouped_product":
        return functools.partial(megablox.product, transposed=bool(options.get("transposed")))
    return functools.partial(megablox.outer_product, generation=generation)


def export(name: str, operands: Sequence[Type], options: Options, target: Target) -> "Function":
    importing.require(name)
    import jax

    from podling.compile.jax import exporting

    types = [jax.ShapeDtypeStruct(shape, _DTYPES[dtype]) for dtype, shape in operands]
    # The user's settings of JAX are for their own functions.
    with jax.enable_x64(False), jax.default_matmul_precision(None):
        return exporting.export(_function(name, options, target.tpu_generation), types, target)


@functools.cache
def _handle(name: str, operands: tuple[Type, ...], options: frozenset[Any], target: Target) -> int:
    return export(name, operands, dict(options), target).define()


def lower(name: str, operands: Sequence[Type], options: Options) -> int | str:
    """The handle of a function for one device's operands, or the reason why there is none."""
    target = targets.current()
    types = tuple((dtype, tuple(shape)) for dtype, shape in operands)
    reason = unsupported_reason(name, types, target)
    return reason or _handle(name, types, frozenset(options.items()), target)
