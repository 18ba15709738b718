"""Attention over a cache of pages: JAX's kernels on a TPU, and a gather elsewhere."""

from typing import Any

import torch

from podling.compile.jax import calling, importing, targets
from podling.compile.jax.attention import attend
from podling.runtime.devices import require_xla

Tensor = torch.Tensor

_RAGGED_VMEM_BYTES = 64 << 20


def _has_kernels() -> bool:
    return targets.current().platform == "tpu" and importing.is_installed()


def _paged_kernel(*operands: Any, **options: Any) -> Any:
    from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention

    return paged_attention(*operands, **options)


def _ragged_kernel(*operands: Any, **options: Any) -> Any:
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ragged_paged_attention

    return ragged_paged_attention(*operands, **options)


def _gather(
    k_pages: Tensor, v_pages: Tensor, lengths: Tensor, page_indices: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's keys and values, and the mask of those in use."""
    pages = page_indices.clamp(0, k_pages.shape[1] - 1)
    positions = torch.arange(pages.shape[1] * k_pages.shape[2], device=pages.device)
    used = (positions < lengths[:, None])[:, None, :, None]
    # The rest of a page may hold anything, NaN included.
    k, v = (
        it[:, pages].flatten(2, 3).transpose(0, 1).to(dtype).where(used, 0)
        for it in (k_pages, v_pages)
    )
    return k, v, used.mT


def paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    pages_per_compute_block: int,
    megacore_mode: str | None = None,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """One unscaled query [batch, heads, features] for each sequence, over its first `lengths`
    keys. Pages are [key heads, pages, page size, features]."""
    op = "paged_attention"
    require_xla(op, q, k_pages, v_pages, lengths, page_indices)
    if megacore_mode not in (None, "kv_head", "batch"):
        raise ValueError(f"{op}: megacore_mode is None, 'kv_head' or 'batch': {megacore_mode!r}.")
    if _has_kernels():
        options = {
            "pages_per_compute_block": pages_per_compute_block,
            "megacore_mode": megacore_mode,
            "attn_logits_soft_cap": attn_logits_soft_cap,
        }
        operands = q, k_pages, v_pages, lengths.int(), page_indices.int()
        return calling.call(op, _paged_kernel, operands, options)
    k, v, used = _gather(k_pages, v_pages, lengths, page_indices, q.dtype)
    return attend(q[:, :, None], k, v, used, 1.0, attn_logits_soft_cap)[:, :, 0]


def multi_queries_paged_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor,
    lengths: Tensor,
    page_indices: Tensor,
    effective_q_lens: Tensor,
    num_kv_pages_per_compute_block: int,
    num_queries_per_compute_block: int,
    use_kernel: bool = True,
    attn_logits_soft_cap: float | None = None,
) -> Tensor:
    """Causal attention of unscaled queries [batch, length, heads, features], whose first
    `effective_q_lens` are each sequence's last tokens. JAX has no kernel for it."""
    op = "multi_queries_paged_attention"
    require_xla(op, q, k_pages, v_pages, lengths, page_indices, effective_q_lens)
    if q.dim() != 4:
        raise AssertionError(f"{op}: expected queries of 4 dimensions, but got {list(q.shape)}.")
    k, v, used = _gather(k_pages, v_pages, lengths, page_indices, q.dtype)
    queries, keys = (torch.arange(it, device=q.device) for it in (q.shape[1], k.shape[2]))
    visible = keys - queries[:, None] <= (lengths - effective_q_lens).view(-1, 1, 1, 1)
    output = attend(q.transpose(1, 2), k, v, used & visible, 1.0, attn_logits_soft_cap)
    return output.transpose(1, 2)


def ragged_paged_attention(
    q: Tensor,
    kv_pages: Tensor,
    kv_lens: Tensor,
    page_indices: Tensor,
    cu_q_lens: Tensor,
    num_seqs: Tensor,
    *,
    sm_scale: float = 1.0,
    sliding_window: int | None = None,
    soft_cap: float | None = None,
    mask_value: float | None = None,
    use_kernel: bool = True,
    k_scale: float | None = None,
    v_scale: float | None = None,
    num_kv_pages_per_block: int | None = None,
    num_queries_per_block: int | None = None,
    vmem_limit_bytes: int | None = None,
) -> Tensor:
    """Causal attention of the last tokens of `num_seqs` sequences, joined as [tokens, heads,
    features]. Pages are [pages, page size, 2 * key heads, features], keys and values in turn."""
    op = "ragged_paged_attention"
    indices = kv_lens, page_indices, cu_q_lens, num_seqs
    require_xla(op, q, kv_pages, *indices)
    # Pallas's interpreter lacks this kernel's views of its buffers.
    if use_kernel and _has_kernels() and targets.current().runs_mosaic:
        options = {
            "sm_scale": sm_scale,
            "sliding_window": sliding_window,
            "soft_cap": soft_cap,
            "mask_value": mask_value,
            "k_scale": k_scale,
            "v_scale": v_scale,
            # JAX's table of sizes asks for a device of its own.
            "num_kv_pages_per_block": num_kv_pages_per_block
            or min(max(1, 2048 // kv_pages.shape[1]), page_indices.shape[1]),
            "num_queries_per_block": num_queries_per_block or 32,
            "vmem_limit_bytes": vmem_limit_bytes or _RAGGED_VMEM_BYTES,
        }
        return calling.call(op, _ragged_kernel, (q, kv_pages, *(i.int() for i in indices)), options)

    def count(size: int) -> Tensor:
        return torch.arange(size, device=q.device)

    # All sequences' pages are one row of keys, of which each query sees its own sequence's part.
    is_live = count(len(kv_lens)) < num_seqs
    positions = count(page_indices.shape[1] * kv_pages.shape[1])
    used = is_live[:, None] & (positions < kv_lens[:, None])
    tokens = count(len(q))[:, None]
    owns = is_live & (cu_q_lens[:-1] <= tokens) & (tokens < cu_q_lens[1:])
    distance = (tokens + kv_lens - cu_q_lens[1:])[:, :, None] - positions
    visible = owns[:, :, None] & (distance >= 0)
    if sliding_window is not None:
        visible &= distance < sliding_window
    rows = kv_pages[page_indices.clamp(0, len(kv_pages) - 1)].flatten(0, 2).to(q.dtype)
    rows = rows.where(used.view(-1, 1, 1), 0).transpose(0, 1)[None]
    k, v = rows[:, 0::2], rows[:, 1::2]
    k, v = (it if scale is None else it * scale for it, scale in ((k, k_scale), (v, v_scale)))
    output = attend(q.transpose(0, 1)[None], k, v, visible.flatten(1), sm_scale, soft_cap)
    return output[0].transpose(0, 1)
