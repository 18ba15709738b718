"""The engine's way to the TPU's kernels, and the warning that a kernel has failed to compile."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from podling import _engine
from podling.job import compiles

_has_warned = False


class KernelWarning(UserWarning):
    """A step was compiled again without the platform's kernels, and is slower for it."""


def _lower(name: str, operands: list[tuple[str, list[int]]], options: dict[str, Any]) -> int | str:
    from podling.compile.jax import kernels

    return kernels.lower(name, operands, options)


@contextlib.contextmanager
def _warn_of_failure(recipe: _engine.Recipe) -> Iterator[None]:
    global _has_warned
    yield
    if recipe.kernel_failure and not _has_warned:
        _has_warned = True
        warnings.warn(
            f"the step of {compiles.line_of(recipe.number)} did not compile with its fused "
            "kernels, so it runs in the portable form, which is slower and needs more memory. "
            f"The error was: {recipe.kernel_failure}",
            KernelWarning,
            stacklevel=1,
        )


def install() -> None:
    _engine.set_kernel_library(_lower)
    compiles.observers.append(_warn_of_failure)
