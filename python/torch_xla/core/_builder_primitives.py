"""Those ops of XLA's builder that `jax.lax` has in another form, or not at all."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

Ints = Sequence[int]
Function = Callable[..., Any]


def _index_vectors(indices: Any, dimension: int) -> Any:
    return indices[..., None] if dimension == indices.ndim else jnp.moveaxis(indices, dimension, -1)


def _of_two_scalars(function: Function, like: Any) -> tuple[Any, tuple[Any, ...]]:
    scalar = jax.ShapeDtypeStruct((), like.dtype)
    closed = jax.make_jaxpr(function)(scalar, scalar)
    return closed.jaxpr, tuple(closed.consts)


def gather(
    x: Any,
    start_indices: Any,
    offset_dims: Ints,
    collapsed_slice_dims: Ints,
    start_index_map: Ints,
    index_vector_dim: int,
    indices_are_sorted: bool | None = None,
    slice_sizes: Ints | None = None,
) -> Any:
    """By default a slice has one element along the dimensions that are indexed or collapsed."""
    narrow = {*collapsed_slice_dims, *start_index_map}
    return lax.gather(
        x,
        _index_vectors(start_indices, index_vector_dim),
        lax.GatherDimensionNumbers(
            tuple(offset_dims), tuple(collapsed_slice_dims), tuple(start_index_map)
        ),
        slice_sizes or [1 if dim in narrow else size for dim, size in enumerate(x.shape)],
        indices_are_sorted=bool(indices_are_sorted),
        mode="clip",
    )


def scatter(
    x: Any,
    scatter_indices: Any,
    updates: Any,
    computation: Function,
    update_window_dims: Ints,
    inserted_window_dims: Ints,
    scatter_dims_to_operand_dims: Ints,
    index_vector_dim: int,
    indices_are_sorted: bool | None = None,
    unique_indices: bool | None = None,
) -> Any:
    jaxpr, constants = _of_two_scalars(computation, x)

    @jax.custom_jvp
    def run(*operands: Any) -> Any:
        return lax.scatter_p.bind(
            *operands,
            update_jaxpr=jaxpr,
            update_consts=constants,
            dimension_numbers=lax.ScatterDimensionNumbers(
                tuple(update_window_dims),
                tuple(inserted_window_dims),
                tuple(scatter_dims_to_operand_dims),
            ),
            indices_are_sorted=bool(indices_are_sorted),
            unique_indices=bool(unique_indices),
            mode=lax.GatherScatterMode.FILL_OR_DROP,
        )

    @run.defjvp
    def _(*_: Any) -> Any:  # JAX's own would be that of overwriting
        raise NotImplementedError("scatter has no gradient")

    return run(x, _index_vectors(scatter_indices, index_vector_dim), updates)


def conv_general_dilated(
    x: Any,
    kernel: Any,
    window_strides: Ints,
    padding: Any,
    lhs_dilation: Ints,
    rhs_dilation: Ints,
    input_batch_dimension: int,
    input_feature_dimension: int,
    kernel_input_feature_dimension: int,
    kernel_output_feature_dimension: int,
    output_batch_dimension: int,
    output_feature_dimension: int,
    input_spatial_dimensions: Ints,
    kernel_spatial_dimensions: Ints,
    output_spatial_dimensions: Ints,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision_config: str | None = None,
) -> Any:
    layout = lax.ConvDimensionNumbers(
        (input_batch_dimension, input_feature_dimension, *input_spatial_dimensions),
        (
            kernel_output_feature_dimension,
            kernel_input_feature_dimension,
            *kernel_spatial_dimensions,
        ),
        (output_batch_dimension, output_feature_dimension, *output_spatial_dimensions),
    )
    window = window_strides, padding, lhs_dilation or None, rhs_dilation or None
    groups = feature_group_count, batch_group_count
    return lax.conv_general_dilated(x, kernel, *window, layout, *groups, precision_config)


def conv_general(
    x: Any, kernel: Any, window_strides: Ints, padding: Any, *args: Any, **kwargs: Any
) -> Any:
    return conv_general_dilated(x, kernel, window_strides, padding, (), (), *args, **kwargs)


def conv_with_general_dimensions(
    x: Any, kernel: Any, window_strides: Ints, *args: Any, padding: str = "valid", **kwargs: Any
) -> Any:
    """`padding` follows the nine arguments that number the dimensions."""
    padding = args[9] if len(args) > 9 else padding
    return conv_general(x, kernel, window_strides, padding.upper(), *args[:9], *args[10:], **kwargs)


def conv_with_general_padding(
    x: Any,
    kernel: Any,
    window_strides: Ints,
    padding: Any,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision_config: str | None = None,
) -> Any:
    options = None, None, None, feature_group_count, batch_group_count, precision_config
    return lax.conv_general_dilated(x, kernel, window_strides, padding, *options)


def conv(
    x: Any,
    kernel: Any,
    window_strides: Ints,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    padding: str = "valid",
    precision_config: str | None = None,
) -> Any:
    options = feature_group_count, batch_group_count, precision_config
    return conv_with_general_padding(x, kernel, window_strides, padding.upper(), *options)


def max_pool(
    x: Any,
    kernel_size: Ints,
    stride: Ints,
    batch_dimension: int,
    feature_dimension: int,
    spatial_dimensions: Ints,
    padding: str = "valid",
) -> Any:
    """`kernel_size` and `stride` have an entry for each dimension."""
    least = -jnp.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return lax.reduce_window(x, x.dtype.type(least), lax.max, kernel_size, stride, padding.upper())


def select_and_scatter(
    x: Any,
    source: Any,
    init_value: Any,
    window_dimensions: Ints,
    window_strides: Ints,
    select_computation: Function,
    scatter_computation: Function,
    padding: Any = "valid",
) -> Any:
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape, window_dimensions, window_strides, padding.upper())
    select_jaxpr, select_consts = _of_two_scalars(select_computation, x)
    scatter_jaxpr, scatter_consts = _of_two_scalars(scatter_computation, x)
    return lax.select_and_scatter_p.bind(
        *(x, source, init_value),
        select_jaxpr=select_jaxpr,
        select_consts=select_consts,
        scatter_jaxpr=scatter_jaxpr,
        scatter_consts=scatter_consts,
        window_dimensions=tuple(window_dimensions),
        window_strides=tuple(window_strides),
        padding=tuple(map(tuple, padding)),
    )


def triangular_solve(
    a: Any,
    b: Any,
    left_side: bool | None = None,
    lower: bool | None = None,
    unit_diagonal: bool | None = None,
    transpose_a: bool | None = None,
) -> Any:
    return lax.linalg.triangular_solve(
        *(a, b),
        left_side=left_side is None or left_side,
        lower=bool(lower),
        unit_diagonal=bool(unit_diagonal),
        transpose_a=bool(transpose_a),
    )


def _lower_sort(context: Any, *operands: Any, comparator: Function, **options: Any) -> Any:
    op = stablehlo.SortOp([it.type for it in operands], operands, **options)
    pairs = [it.update(shape=()) for it in context.avals_in for _ in range(2)]
    scalars = [ir.RankedTensorType.get([], it.type.element_type) for it in operands]
    block = op.comparator.blocks.append(*(it for it in scalars for _ in range(2)))
    inner = context.replace(avals_in=pairs, avals_out=[pairs[0].update(dtype=jnp.dtype(bool))])
    with ir.InsertionPoint(block):
        stablehlo.return_(mlir.lower_fun(comparator, False)(inner, *block.arguments))
    return op.results


# JAX's sort takes no comparator.
_sort = Primitive("sort_by_comparator")
_sort.multiple_results = True
_sort.def_abstract_eval(lambda *operands, **_: operands)
_sort.def_impl(lambda *operands, **options: jax.jit(lambda: _sort.bind(*operands, **options))())
mlir.register_lowering(_sort, _lower_sort)


def sort(
    ops: Sequence[Any],
    comparator: Function,
    dimension: int | None = None,
    is_stable: bool | None = None,
) -> Any:
    dimension = -1 if dimension is None else dimension
    found = _sort.bind(*ops, comparator=comparator, dimension=dimension, is_stable=bool(is_stable))
    return found[0] if len(found) == 1 else tuple(found)


def map_elements(
    ops: Sequence[Any],
    computation: Function,
    dimensions: Ints,
    static_operands: Sequence[Any] = (),
    builder: Any = None,
) -> Any:
    return jnp.vectorize(lambda *scalars: computation(*scalars, *static_operands))(*ops)
