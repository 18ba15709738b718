"""Pallas kernels: the user's own, and those for attention and grouped products."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from podling.compile.jax import importing
from podling.compile.jax.attention import FlashAttention, flash_attention
from podling.compile.jax.calling import make_kernel_from_pallas, trace_pallas
from podling.compile.jax.grouped import GMM, gmm, gmm_backward, repeat_with_fixed_output_size, tgmm
from podling.compile.jax.importing import jax_import_guard
from podling.compile.jax.paged import (
    multi_queries_paged_attention,
    paged_attention,
    ragged_paged_attention,
)
from torch_xla._ops import library
from torch_xla.experimental.xla_quantized_matmul import quantized_matmul

__all__ = [
    "DEFAULT_MASK_VALUE",
    "GMM",
    "FlashAttention",
    "convert_torch_dtype_to_jax",
    "flash_attention",
    "gmm",
    "gmm_backward",
    "jax_import_guard",
    "make_kernel_from_pallas",
    "multi_queries_paged_attention",
    "paged_attention",
    "quantized_matmul_int8",
    "ragged_paged_attention",
    "repeat_with_fixed_output_size",
    "tgmm",
    "to_jax_shape_dtype_struct",
    "trace_pallas",
]

DEFAULT_MASK_VALUE = -0.7 * torch.finfo(torch.float32).max


def convert_torch_dtype_to_jax(dtype: torch.dtype) -> Any:
    importing.require("convert_torch_dtype_to_jax")
    from podling.compile.jax import tracing

    try:
        return tracing.jax_dtype(dtype)
    except AttributeError:
        raise ValueError(f"convert_torch_dtype_to_jax: JAX has no {dtype}.") from None


def to_jax_shape_dtype_struct(tensor: Tensor) -> Any:
    dtype = convert_torch_dtype_to_jax(tensor.dtype)
    import jax

    return jax.ShapeDtypeStruct(tensor.shape, dtype)


def quantized_matmul_int8(
    x: Tensor,
    w: Tensor,
    scalar: Tensor,
    zero_point: Tensor | None = None,
    quant_block_size: Tensor | None = None,
    quantize_activation: bool = False,
    batch_block_size: int | None = None,
    out_block_size: int | None = None,
    in_block_size: int | None = None,
) -> Tensor:
    """A linear layer with an int8 weight [outputs, inputs], and a scale for each output."""
    if zero_point is not None or quant_block_size is not None:
        raise AssertionError(
            "quantized_matmul_int8: for a zero point or blocks, use xla_quantized_matmul."
        )
    return quantized_matmul(x, w, scalar, quantize_activation=quantize_activation).to(x.dtype)


def _define(function: Callable[..., Tensor], parameters: str, calls_jax: bool = False) -> None:
    """The function as an op of `torch.ops.xla`."""
    name, schema = function.__name__, f"({parameters}) -> Tensor"
    names = [it.name for it in torch._C.parse_schema(name + schema).arguments]

    def by_name(*args: Any) -> Tensor:
        return function(**dict(zip(names, args, strict=False))).contiguous()

    if calls_jax:  # which torch.compile cannot trace
        op = torch.library.custom_op(f"xla::{name}", by_name, mutates_args=(), schema=schema)
        op.register_fake(lambda q, *_: q.new_empty(q.shape))
    else:
        library.define(name + schema)
        library.impl(name, function, "CompositeImplicitAutograd")


_PAGES = "Tensor q, Tensor k_pages, Tensor v_pages, Tensor lengths, Tensor page_indices"
_define(flash_attention, "Tensor q, Tensor k, Tensor v, bool casual=False")  # sic
_define(
    gmm,
    "Tensor lhs, Tensor rhs, Tensor group_sizes, int[]? tiling=None, Tensor? group_offset=None, "
    "bool transpose_rhs=False",
)
_define(
    multi_queries_paged_attention,
    f"{_PAGES}, Tensor effective_q_lens, int num_kv_pages_per_compute_block, "
    "int num_queries_per_compute_block, bool use_kernel, float? attn_logits_soft_cap=None",
)
_define(
    paged_attention,
    f"{_PAGES}, int pages_per_compute_block, str? megacore_mode=None, "
    "float? attn_logits_soft_cap=None",
    calls_jax=True,
)
_define(
    quantized_matmul_int8,
    "Tensor x, Tensor w, Tensor scalar, Tensor? zero_point=None, Tensor? quant_block_size=None, "
    "bool quantize_activation=False, int? batch_block_size=None, int? out_block_size=None, "
    "int? in_block_size=None",
)
_define(
    ragged_paged_attention,
    "Tensor q, Tensor kv_pages, Tensor kv_lens, Tensor page_indices, Tensor cu_q_lens, "
    "Tensor num_seqs, float sm_scale=1, int? sliding_window=None, float? soft_cap=None, "
    "float? mask_value=None, float? k_scale=None, float? v_scale=None, bool use_kernel=True, "
    "int? num_kv_pages_per_block=None, int? num_queries_per_block=None, int? vmem_limit_bytes=None",
    calls_jax=True,
)
