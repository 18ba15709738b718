"""A cache of keys and values whose shape stays as it fills. Importing this imports Transformers."""

from typing import Any

import torch
from torch.nn.functional import pad
from transformers import cache_utils


class BucketedLayer(cache_utils.CacheLayerMixin):
    """Stands in for a dynamic layer. A token's slot is its position, less what has slid out of a
    window. So the prompt's padding lies where causality hides it, until new tokens overwrite it."""

    keys: Any
    values: Any

    def __init__(self, dynamic: Any) -> None:
        super().__init__()
        self._dynamic, self.is_sliding = dynamic, dynamic.is_sliding
        self._length = 0
        self._beams: list[torch.Tensor] = []

    def reserve(self, prompt_length: int, capacities: list[int]) -> None:
        self._prompt_length, self._capacities = prompt_length, capacities

    def _span(self, length: int) -> tuple[int, int]:
        """The number of slots that hold so many tokens, and the position in the first."""
        size = next(it for it in self._capacities if it >= length)
        if self.is_sliding:
            size = min(size, self._dynamic.sliding_window)
        return size, max(0, length - size)

    def _resized(self, states: torch.Tensor, size: int, shift: int) -> torch.Tensor:
        if self.is_sliding and size == self._dynamic.sliding_window:
            slots = torch.arange(size, device=states.device) + shift
            return states.index_select(2, slots.clamp(max=states.size(2) - 1))
        return states if size == states.size(2) else pad(states, (0, 0, 0, size - states.size(2)))

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self._length, self.device = self._prompt_length, key_states.device
        self.is_initialized = True
        size, start = self._span(max(self._length, 1))
        self.keys = self._resized(key_states, size, start).clone()
        self.values = self._resized(value_states, size, start).clone()

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
            return key_states, value_states  # the prompt attends only to itself
        self._follow_beams()
        size, start = self._span(self._length + 1)
        shift = start - self._span(self._length)[1]
        slot = torch.full((1,), self._length - start, device=self.device)
        self.keys = self._resized(self.keys, size, shift).index_copy_(2, slot, key_states)
        self.values = self._resized(self.values, size, shift).index_copy_(2, slot, value_states)
        self._length += 1
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        """It waits for the next token, as after the last it would be a program of its own."""
        self._beams.append(beam_idx)

    def _follow_beams(self) -> None:
        for rows in self._beams:
            self.keys, self.values = (it.index_select(0, rows) for it in (self.keys, self.values))
        self._beams.clear()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._span(self._length + 1) if self._length else (query_length, 0)

    def get_seq_length(self) -> int:
        return self._length

    def get_max_length(self) -> int:
        return int(self._dynamic.get_max_length())

    def as_dynamic(self) -> Any:
        """The layer that it stood in for, with views of the tokens that this would hold."""
        layer = self._dynamic
        if self.is_initialized:
            self._follow_beams()
            end = self._length - self._span(self._length)[1]
            kept = min(end, layer.sliding_window - 1) if self.is_sliding else end
            layer.lazy_initialization(self.keys, self.values)
            layer.keys, layer.values = (
                it[:, :, end - kept : end] for it in (self.keys, self.values)
            )
            if self.is_sliding:
                layer.cumulative_length = self._length
        return layer


class BucketedCache(cache_utils.Cache):
    """`pads` says whether the model's results are known not to change with padded prompts."""

    def __init__(self, dynamic: Any, pads: bool) -> None:
        super().__init__([BucketedLayer(it) if _grows(it) else it for it in dynamic.layers])
        self._dynamic = dynamic
        self.prompt_device: torch.device | None = None  # once the prompt has run
        # A recurrent state would take in the padding.
        self.pads = pads and not any(self.is_linear)
        self.source_length: int | None = None

    @property
    def is_compileable(self) -> bool:
        """If so, the loop makes the mask on the host. A prompt's is better made on the device."""
        return self.prompt_device is not None

    def reserve(self, prompt_length: int, capacities: list[int]) -> None:
        for layer in self.layers:
            if isinstance(layer, BucketedLayer):
                layer.reserve(prompt_length, capacities)

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx.to(self.prompt_device))  # one upload for all layers

    def as_dynamic(self) -> Any:
        self._dynamic.layers = [
            it.as_dynamic() if isinstance(it, BucketedLayer) else it for it in self.layers
        ]
        return self._dynamic


class _Seq2SeqCache(cache_utils.EncoderDecoderCache):
    def reorder_cache(self, beam_idx: Any) -> None:
        """The beams of a row have the same keys from the encoder."""
        self.self_attention_cache.reorder_cache(beam_idx)


def _grows(layer: Any) -> bool:
    return type(layer) in (cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer)


def bucketed_cache(config: Any, pads: bool) -> Any:
    """In place of a model's default cache, or None if that has layers of other kinds."""
    decoder = config.get_text_config(decoder=True)
    dynamic = cache_utils.DynamicCache(config=decoder)
    fixed = cache_utils.DummyLayer, cache_utils.LinearAttentionLayer
    if not dynamic.layers or not all(_grows(it) or type(it) in fixed for it in dynamic.layers):
        return None
    cache = BucketedCache(dynamic, pads)
    if config.is_encoder_decoder:
        return _Seq2SeqCache(cache, cache_utils.DynamicCache(config=decoder))
    return cache


def bucketed_part(cache: Any) -> BucketedCache | None:
    part = getattr(cache, "self_attention_cache", cache)
    return part if isinstance(part, BucketedCache) else None


def default_cache(cache: Any) -> Any:
    """What the caller would have got, with no padding."""
    part = bucketed_part(cache)
    if part is None:
        return cache
    if part is cache:
        return part.as_dynamic()
    for layer in cache.cross_attention_cache.layers:
        if layer.is_initialized:
            layer.keys = layer.keys[:, :, : part.source_length]
            layer.values = layer.values[:, :, : part.source_length]
    return cache_utils.EncoderDecoderCache(part.as_dynamic(), cache.cross_attention_cache)
