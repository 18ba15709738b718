"""Usually imported as `xb`."""

from typing import Any

from podling.compile.jax import importing
from podling.compile.jax.calling import call_jax

__all__ = ["call_jax"]


def __getattr__(name: str) -> Any:
    if name not in ("Op", "Shape", "Type", "create_computation", "mkshape"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importing.require(f"xla_builder.{name}")
    from torch_xla.core import _builder_ops

    return getattr(_builder_ops, name)
