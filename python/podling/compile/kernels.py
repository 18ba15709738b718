"""The engine's way to the TPU's kernels, and the warning that a kernel has failed to compile."""

from podling import _engine
from podling.compile.jax import kernels
from podling.job import compiles


class KernelWarning(UserWarning):
    """A step was compiled again without the platform's kernels, and is slower for it."""


def _failure_of(recipe: _engine.Recipe) -> str | None:
    return recipe.kernel_failure and (
        "did not compile with its fused kernels, so it runs in the portable form, which is slower "
        f"and needs more memory. The error was: {recipe.kernel_failure}"
    )


def install() -> None:
    _engine.set_kernel_library(kernels.lower)
    compiles.warn_once(KernelWarning, _failure_of)
