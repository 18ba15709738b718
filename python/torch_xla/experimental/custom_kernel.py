"""Pallas kernels: the user's own, and those for attention and grouped products."""

from podling.compile.jax.attention import FlashAttention, flash_attention
from podling.compile.jax.calling import make_kernel_from_pallas, trace_pallas
from podling.compile.jax.grouped import GMM, gmm, gmm_backward, repeat_with_fixed_output_size, tgmm
from podling.compile.jax.importing import jax_import_guard
from podling.compile.jax.paged import paged_attention, ragged_paged_attention

__all__ = [
    "GMM",
    "FlashAttention",
    "flash_attention",
    "gmm",
    "gmm_backward",
    "jax_import_guard",
    "make_kernel_from_pallas",
    "paged_attention",
    "ragged_paged_attention",
    "repeat_with_fixed_output_size",
    "tgmm",
    "trace_pallas",
]
