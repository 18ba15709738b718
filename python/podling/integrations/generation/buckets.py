"""The lengths of prompts and caches that `generate` compiles for."""

from typing import Any

import torch

from podling.data import buckets

# A limit of many tokens is seldom reached, so a cache starts with room for fewer.
_ROOMS = (1024, 8192)
_DEFAULT_NEW_TOKENS = 20


def bucket(length: int) -> int:
    """Those of batches, with fewer short ones: a prompt runs once for all of its new tokens."""
    step = 32 if length <= 32 else 64
    return buckets.bucket(-(-length // step) * step)


def _within_positions(padded: int, length: int, config: Any) -> int:
    config = config.get_text_config(decoder=True)
    names = "max_position_embeddings", "max_target_positions"
    limits = [it for name in names if (it := getattr(config, name, None)) and it >= length]
    return min([padded, *limits])


def prompt_width(length: int, config: Any) -> int:
    return _within_positions(bucket(length), length, config)


def capacities(width: int, settings: Any, config: Any) -> list[int]:
    """The sizes that a cache goes through, which are the same for all prompts of one width."""
    longest = max(settings.max_length, width + (settings.max_new_tokens or _DEFAULT_NEW_TOKENS))
    last = _within_positions(bucket(longest), max(settings.max_length - 1, width), config)
    return [size for room in _ROOMS if (size := bucket(width + room)) < last] + [last]


def padded(rows: torch.Tensor, width: int, value: int | None = None) -> torch.Tensor:
    """On the right, with `value` or else the last column. It is done on the host."""
    length = rows.size(-1)
    result = rows.cpu()[..., torch.arange(width, device="cpu").clamp(max=length - 1)]
    if value is not None:
        result[..., length:] = value
    return result.contiguous().to(rows.device)
