"""Decides whether a call of `generate` can keep its loop on the host, and runs it there."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from podling import _engine
from podling.data import buckets
from podling.integrations.generation import callbacks
from podling.integrations.generation.prefill import MASKED_ENCODERS
from podling.integrations.generation.transfers import moved
from podling.integrations.import_hooks import on_import, wrap
from podling.integrations.transformers_padding import runs_known_code
from podling.runtime import rng

_INPUTS = ("inputs", "input_ids", "input_features")
_BESIDE_INPUTS = (
    "attention_mask",
    "position_ids",
    "token_type_ids",
    "decoder_input_ids",
    "decoder_attention_mask",
    "labels",
)
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_FOR_SOUNDS_AND_IMAGES = ("torch.nn.modules.conv", "torch.nn.modules.pooling")  # never padded
# A model that has its own of these may expect the loop's tensors on its device, or its own cache.
_STEPS = (
    "_prepare_cache_for_generation",
    "_prepare_position_ids_for_generation",
    "_prepare_text_encoder_decoder_kwargs_for_generation",
    "_update_model_kwargs_for_generation",
    "_prefill",
    "_sample",
    "_beam_search",
)


def _has_plain_adapters(model: Any) -> bool:
    """PEFT's others add tokens, count from the prompt's end, or call the model twice."""
    return getattr(model.prepare_inputs_for_generation, "__self__", None) is model and not any(
        it.is_prompt_learning
        or it.peft_type in ("XLORA", "ADAPTION_PROMPT")
        or getattr(it, "alora_invocation_tokens", None)
        for it in getattr(model, "peft_config", {}).values()
    )


def _takes_buckets(model: Any, settings: Any) -> bool:
    from transformers import GenerationMixin

    config = model.config.get_text_config(decoder=True)
    is_sized_by_mask = config.model_type == "bloom" or getattr(config, "alibi", False)
    return bool(
        model._can_compile_fullgraph  # which is how a model says that it takes a static cache
        and model._supports_default_dynamic_cache()
        and all(getattr(type(model), it) is getattr(GenerationMixin, it) for it in _STEPS)
        and config._attn_implementation in ("sdpa", "eager")
        and not is_sized_by_mask
        and not (model.training and model.is_gradient_checkpointing)
        and _has_plain_adapters(model)
        and settings.use_cache
        and settings.cache_implementation in (None, "dynamic")
        and not (settings.output_attentions or settings.prefill_chunk_size or settings.is_assistant)
    )


def _is_ordinary(model: Any, settings: Any, first: Any, options: dict[str, Any]) -> bool:
    """No other tensor or model meets the loop's tensors."""
    from transformers.integrations.fsdp import is_fsdp_managed_module

    if not (torch.is_tensor(first) and first.numel()):
        return False
    if model.config.is_encoder_decoder:
        is_known = model.config.model_type in (*MASKED_ENCODERS, "whisper")
    else:
        is_known = first.dim() == 2
    others = [it for name, it in options.items() if it is not first and name not in _BESIDE_INPUTS]
    return (
        is_known
        and settings.get_generation_mode(options.get("assistant_model")) in _MODES
        and settings.guidance_scale in (None, 1)
        and not (settings.token_healing or options.get("custom_generate"))
        and not (options.get("synced_gpus") or is_fsdp_managed_module(model))
        and not any(map(torch.is_tensor, tree_leaves(others)))
    )


def _may_pad(model: Any, settings: Any, mask: torch.Tensor | None) -> bool:
    return (
        buckets.are_enabled()
        and not settings.output_hidden_states
        and runs_known_code(model, _FOR_SOUNDS_AND_IMAGES)
        and (mask is None or bool(mask.cpu().any(-1).all()))  # an empty row may attend to padding
    )


def _cache_for_host(model: Any, settings: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments that give the model a cache of fixed shape, or None if there are none."""
    from podling.integrations.generation.cache import bucketed_cache

    given = options.get("cache", options.get("past_key_values", options.get("cache_params")))
    if settings.cache_implementation == "static" or getattr(given, "is_compileable", False):
        return {}
    if given is not None or not _takes_buckets(model, settings):
        return None
    cache = bucketed_cache(model.config, _may_pad(model, settings, options.get("attention_mask")))
    if cache is None:
        return None
    changes = {"cache": cache}
    if settings.cache_implementation:
        changes["cache_implementation"] = None
    if options.get("output_router_logits") or getattr(model.config, "output_router_logits", False):
        changes["output_router_logits"] = False  # their loss is dropped, and refuses a cache's mask
    return changes


@contextmanager
def _host_draws_following(device: torch.device) -> Iterator[None]:
    """The device's generator still decides the tokens, so all hosts under SPMD pick the same."""
    with torch.random.fork_rng(devices=[], device_type="xla"):
        torch.default_generator.manual_seed(rng.get_rng_state(device))
        torch.rand((), device=device)
        yield


def _for_caller(result: Any, device: torch.device) -> Any:
    from podling.integrations.generation.cache import default_cache

    if torch.is_tensor(result):
        return result.to(device)
    for name, value in list(result.items()):
        result[name] = default_cache(value) if name == "cache" else moved(value, device)
    _engine.flush()  # or the last reordering of beams would become part of the next program
    return result


def _generate(original: Callable[..., Any], model: Any, *arguments: Any, **keywords: Any) -> Any:
    """The loop appends to the ids, the positions and the mask, and each new length would be a
    compile. It also accepts those on the host, and then sends the model only fixed shapes."""
    if model.device.type != "xla":
        return original(model, *arguments, **keywords)
    options = inspect.signature(original).bind(model, *arguments, **keywords).arguments
    extra = options.pop("kwargs", {})
    settings, _ = model._prepare_generation_config(options.get("generation_config"), **extra)
    options = {name: it for name, it in (options | extra).items() if name != "self"}
    first: Any = next((options[name] for name in _INPUTS if options.get(name) is not None), None)
    is_ordinary = _is_ordinary(model, settings, first, options)
    if not is_ordinary or (cache := _cache_for_host(model, settings, options)) is None:
        return original(model, *arguments, **keywords)

    for name in options.keys() & {*_INPUTS, *_BESIDE_INPUTS}:
        options[name] = moved(options[name], "cpu")
    if first.is_xla:
        options |= callbacks.for_host(options, first.device)
    with (
        _host_draws_following(first.device)
        if settings.do_sample and first.is_xla
        else nullcontext()
    ):
        _engine.flush()  # so that earlier work is no part of the prompt's program
        result = original(model, **options | cache)
    return _for_caller(result, first.device)


def _patch_generate(module: Any) -> None:
    if not hasattr(module, "move_to_device"):  # older releases need the ids on the model's device
        raise AttributeError("its generate takes no ids on the host")
    wrap(module.GenerationMixin, "generate", _generate)


on_import("transformers.generation.utils", _patch_generate)
