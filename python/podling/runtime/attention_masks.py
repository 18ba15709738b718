"""Masks that the engine takes apart again for a fused kernel, and so never writes out."""

import torch

_library = torch.library.Library("podling", "FRAGMENT")


def structured_mask(
    shape: tuple[int, int],
    device: torch.device,
    is_causal: bool = False,
    window: int = 0,
    query_segments: torch.Tensor | None = None,
    key_segments: torch.Tensor | None = None,
    kept_keys: torch.Tensor | None = None,
) -> torch.Tensor | None:
    """A boolean that broadcasts to [batch, 1, queries, keys], or None if each query sees all."""
    terms = []
    if is_causal:
        causal = torch.ones(shape, dtype=torch.bool, device=device).tril()
        terms.append(torch.ops.podling.sliding_window(causal, window) if window else causal)
    if query_segments is not None and key_segments is not None:
        terms.append(query_segments[:, None, :, None] == key_segments[:, None, None, :])
    if kept_keys is not None:
        terms.append(kept_keys[:, None, None, :])
    mask = None
    for term in terms:
        mask = term if mask is None else mask & term
    return mask


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None = None,
    query_segments: torch.Tensor | None = None,
    key_segments: torch.Tensor | None = None,
    is_causal: bool = False,
    window: int = 0,
    dropout: float = 0.0,
    scale: float | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    if window < 0 or (window and not is_causal):
        raise ValueError(f"attention: a window must be positive and causal, but it is {window}.")
    if (query_segments is None) != (key_segments is None):
        raise ValueError("attention: segments need ids for both the queries and the keys.")
    if mask is not None or window or query_segments is not None:
        shape = query.size(2), key.size(2)
        allowed = structured_mask(
            shape, query.device, is_causal, window, query_segments, key_segments
        )
        if mask is None or allowed is None:
            mask = allowed if mask is None else mask
        else:
            mask = mask & allowed if mask.dtype == torch.bool else mask.where(allowed, -torch.inf)
        is_causal = False
    output, log_sum, seed, _ = torch.ops.aten._scaled_dot_product_efficient_attention(
        query, key, value, mask, True, dropout, is_causal, scale=scale
    )
    return output, log_sum[..., : query.size(2)], seed


def register() -> None:
    """Attention with any of the masks, for the adapters that need its log-sum-exp too."""
    _library.define(
        "attention(Tensor query, Tensor key, Tensor value, Tensor? mask=None, "
        "Tensor? query_segments=None, Tensor? key_segments=None, bool is_causal=False, "
        "int window=0, float dropout=0.0, float? scale=None) -> (Tensor, Tensor, Tensor)"
    )
    _library.impl("attention", _attention, "CompositeImplicitAutograd")
