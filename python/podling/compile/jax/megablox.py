"""JAX's grouped products for TPUs, with the operands of Podling's."""

from typing import Any

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm

_LANES = 128
_TILE = 512


def _in_tiles(x: Any) -> Any:
    return jnp.pad(x, [(0, -len(x) % _LANES), (0, 0)])


def _tiling(lhs: Any, columns: int, is_wide: bool) -> tuple[int, int, int]:
    rows, inner = lhs.shape
    most = 2 * _TILE if is_wide else _TILE
    height = max(size for size in range(_LANES, _TILE + 1, _LANES) if rows % size == 0)
    return height, min(inner, most), min(columns, most)


def _within(sizes: Any, rows: int) -> Any:
    """The kernel would follow wrong sizes out of its operands."""
    return jnp.diff(jnp.minimum(jnp.cumsum(jnp.maximum(sizes, 0)), rows), prepend=0)


def product(lhs: Any, rhs: Any, sizes: Any, *, transposed: bool) -> list[Any]:
    padded = _in_tiles(lhs)
    tiling = _tiling(padded, rhs.shape[1 if transposed else 2], lhs.dtype == jnp.bfloat16)
    sizes = _within(sizes, len(lhs))
    return [gmm(padded, rhs, sizes, lhs.dtype, tiling, transpose_rhs=transposed)[: len(lhs)]]


def outer_product(lhs: Any, rhs: Any, sizes: Any, *, generation: int) -> list[Any]:
    padded = _in_tiles(lhs)
    # A wide tile's float32 sums fit the kernel's memory only from v6e on.
    tiling = _tiling(padded, rhs.shape[1], lhs.dtype == jnp.bfloat16 and generation >= 6)
    return [tgmm(padded.T, _in_tiles(rhs), _within(sizes, len(lhs)), lhs.dtype, tiling)]
