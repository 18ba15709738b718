"""The engine's way to the TPU's kernels, and the warning that a kernel has failed to compile."""

from typing import Any

from podling import _engine
from podling.job import compiles


class KernelWarning(UserWarning):
    """A step was compiled again without the platform's kernels, and is slower for it."""


def _lower(name: str, operands: list[tuple[str, list[int]]], options: dict[str, Any]) -> int | str:
    from podling.compile.jax import kernels

    return kernels.lower(name, operands, options)


def _failure_of(recipe: _engine.Recipe) -> str | None:
    return recipe.kernel_failure and (
        "did not compile with its fused kernels, so it runs in the portable form, which is slower "
        f"and needs more memory. The error was: {recipe.kernel_failure}"
    )


def install() -> None:
    _engine.set_kernel_library(_lower)
    compiles.warn_once(KernelWarning, _failure_of)
