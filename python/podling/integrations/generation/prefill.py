"""Pads a prompt, or an encoder's input, on its way to the model. The loop never sees padding."""

from collections.abc import Callable
from typing import Any

import torch

from podling.integrations.generation.buckets import capacities, padded, prompt_width
from podling.integrations.generation.transfers import moved
from podling.integrations.import_hooks import patch

# In others padding could shift blocks, pools or the experts' capacity.
MASKED_ENCODERS = (
    "bart",
    "blenderbot",
    "blenderbot-small",
    "m2m_100",
    "marian",
    "mbart",
    "mt5",
    "pegasus",
    "t5",
    "umt5",
)


def _bucketed_part(options: dict[str, Any]) -> Any:
    from podling.integrations.generation.cache import bucketed_part

    return bucketed_part(options.get("cache"))


def _pad(inputs: dict[str, Any], prefix: str, width: int) -> None:
    """The last token is repeated, so that no id or position is out of range."""
    if inputs.get(f"{prefix}attention_mask") is None:
        ids = inputs[f"{prefix}input_ids"]
        inputs[f"{prefix}attention_mask"] = torch.ones_like(ids, device="cpu").to(ids.device)
    for name in "input_ids", "position_ids", "token_type_ids", "attention_mask":
        if (rows := inputs.get(prefix + name)) is not None:
            inputs[prefix + name] = padded(rows, width, 0 if name == "attention_mask" else None)


@patch("transformers.generation.utils", "GenerationMixin._prefill")
def _prefill(
    original: Callable[..., Any],
    model: Any,
    input_ids: torch.Tensor,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    *arguments: Any,
    **keywords: Any,
) -> Any:
    cache = _bucketed_part(model_kwargs)
    if cache is None:
        return original(model, input_ids, generation_config, model_kwargs, *arguments, **keywords)
    length = input_ids.size(1)
    width = prompt_width(length, model.config)
    cache.reserve(length, capacities(width, generation_config, model.config))
    inputs = model.prepare_inputs_for_generation(input_ids, is_first_iteration=True, **model_kwargs)
    is_seq2seq = model.config.is_encoder_decoder
    # A long prompt makes Phi-3 drop the cache, and a decoder mostly starts from a single token.
    if cache.pads and _bucketed_part(inputs) and (length > 1 or not is_seq2seq):
        _pad(inputs, "decoder_" if is_seq2seq else "", width)
        last = torch.tensor([length - 1], device="cpu").to(model.device)
        if keeps_last := "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = last
        outputs = model(**inputs, return_dict=True)
        if not keeps_last:
            outputs.logits = outputs.logits.index_select(1, last)
    else:
        outputs = model(**inputs, return_dict=True)
    cache.prompt_device = model.device
    return outputs


@patch(
    "transformers.generation.utils",
    "GenerationMixin._prepare_text_encoder_decoder_kwargs_for_generation",
)
def _encode(
    original: Callable[..., Any],
    model: Any,
    inputs_tensor: torch.Tensor,
    model_kwargs: dict[str, Any],
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """The loop sends the decoder its inputs from the host, but not the encoder."""
    if model.device.type == "xla" and inputs_tensor.is_cpu:
        source = {"input_ids": inputs_tensor, "attention_mask": model_kwargs.get("attention_mask")}
        cache = _bucketed_part(model_kwargs)
        if cache is not None and cache.pads and model.config.model_type in MASKED_ENCODERS:
            cache.source_length = inputs_tensor.size(1)
            _pad(source, "", prompt_width(cache.source_length, model.config))
        inputs_tensor, mask = moved(tuple(source.values()), model.device)
        if mask is not None:
            model_kwargs["attention_mask"] = mask
    return original(model, inputs_tensor, model_kwargs, *arguments, **keywords)
