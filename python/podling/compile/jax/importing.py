"""Imports JAX so that it leaves the accelerators to Podling."""

import functools
import os
import warnings
from collections.abc import Callable
from importlib.util import find_spec

# A program that uses JAX for itself alone never runs these.
on_first_use: list[Callable[[], None]] = []


def is_installed() -> bool:
    return find_spec("jax") is not None


@functools.cache
def _confine_to_cpu() -> None:
    flags = os.environ.get("LIBTPU_INIT_ARGS")
    import jax

    # On a TPU host, importing JAX adds flags that are meant for its own runtime.
    if flags is None:
        os.environ.pop("LIBTPU_INIT_ARGS", None)
    else:
        os.environ["LIBTPU_INIT_ARGS"] = flags
    jax.config.update("jax_platforms", "cpu")
    for hook in on_first_use:
        hook()
    # A loader's forked workers never use JAX's threads.
    warnings.filterwarnings("ignore", r"os\.fork\(\) was called", RuntimeWarning)


def require(op: str) -> None:
    try:
        _confine_to_cpu()
    except ModuleNotFoundError as error:
        if error.name != "jax":
            raise
        raise ModuleNotFoundError(
            f"{op} needs JAX. Run: pip install 'podling[simulate]'", name="jax"
        ) from None


def jax_import_guard() -> None:
    """Keep JAX on the CPU. Call it before making any JAX array. Without JAX it does nothing."""
    if is_installed():
        _confine_to_cpu()
