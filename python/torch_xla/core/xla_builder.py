"""Usually imported as `xb`."""

from typing import Any

from podling.compile.jax import importing
from podling.compile.jax.calling import call_jax

__all__ = ["call_jax"]

_NEED_JAX = {"Op", "Shape", "Type", "create_builder", "mkparam", "mkshape", "tensor_shape"}
_NEED_JAX |= {"create_computation", "get_computation_hlo", "xla_computation_as_func"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_JAX:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importing.require(f"xla_builder.{name}")
    from torch_xla.core import _builder_ops

    return getattr(_builder_ops, name)
