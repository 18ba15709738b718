"""What `Op.set_dimension_size` gives. Shapes are fixed, so the array keeps its own, and the number
of elements that count goes along with it, as after XLA's dynamic padder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

# The methods of `Op` that work on each element alone.
ELEMENTWISE = {
    *(f"__{it}__" for it in ("add", "sub", "mul", "truediv", "mod", "pow", "neg", "and", "or")),
    *(f"__{it}__" for it in ("xor", "not", "lt", "le", "gt", "ge", "eq", "ne", "lshift", "rshift")),
    *("sin", "cos", "tan", "sinh", "cosh", "tanh", "asin", "acos", "atan", "atan2", "exp", "expm1"),
    *("log", "log1p", "sqrt", "rsqrt", "ceil", "floor", "erf", "erfc", "erfinf", "real", "imag"),
    *("conj", "clz", "max", "min", "clamp", "select", "cast"),
    *("scalar_like", "zeros_like", "ones_like"),
}
# Those that heed the sizes themselves, or only pass the op on.
AWARE = {
    *("set_dimension_size", "get_dimension_size", "reduce", "reduce_all", "tuple", "call"),
    *("get_tuple_element", "conditional", "mkconditional", "while_loop", "mkwhile"),
}


@jax.tree_util.register_dataclass
@dataclass
class Bounded:
    array: Any
    sizes: dict[int, Any]  # by dimension


def parts(x: Any) -> tuple[Any, dict[int, Any]]:
    return (x.array, x.sizes) if isinstance(x, Bounded) else (x, {})


def set_size(x: Any, size: Any, dimension: int) -> Bounded:
    array, sizes = parts(x)
    if not 0 <= dimension < array.ndim or size.ndim or not jnp.issubdtype(size.dtype, jnp.integer):
        raise ValueError(
            f"set_dimension_size: expected an integer scalar and a dimension below {array.ndim}, "
            f"but got {size.dtype}{list(size.shape)} and {dimension}."
        )
    size = jnp.clip(size, 0, array.shape[dimension]).astype(jnp.int32)
    return Bounded(array, sizes | {dimension: size})


def get_size(x: Any, dimension: int) -> Any:
    array, sizes = parts(x)
    return sizes.get(dimension, jnp.int32(array.shape[dimension]))


def reduce(x: Any, init: Any, computation: Callable[..., Any], dimensions: Sequence[int]) -> Any:
    array, sizes = parts(x)
    for dim in sorted(sizes.keys() & set(dimensions)):
        counts = lax.broadcasted_iota(jnp.int32, array.shape, dim) < sizes[dim]
        array = jnp.where(counts, array, init)
    result = lax.reduce(array, init, computation, dimensions)
    left = {
        dim - sum(it < dim for it in dimensions): size
        for dim, size in sizes.items()
        if dim not in dimensions
    }
    return Bounded(result, left) if left else result


def narrow(x: Any) -> Any:
    """Once it holds tensors. This reads its sizes."""
    tensor, sizes = parts(x)
    for dim, size in sizes.items():
        tensor = tensor.narrow(dim, 0, int(size))
    return tensor
