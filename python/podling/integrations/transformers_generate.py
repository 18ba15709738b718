"""Transformers' `generate` with a static cache, in a few programs however many tokens it makes.

Its loop appends to the ids, the positions and the mask, and each new length would be a compile. It
also accepts those on the host, and then sends the model only inputs of a fixed shape.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from podling.runtime import rng
from podling.runtime.devices import is_xla

_GROWING = ("inputs", "input_ids", "attention_mask", "position_ids", "token_type_ids")
# With these, the caller's own code or tensors would meet the ids, and expect them on the device.
_FOREIGN = (
    "logits_processor",
    "stopping_criteria",
    "prefix_allowed_tokens_fn",
    "assistant_model",
    "custom_generate",
    "negative_prompt_ids",
    "inputs_embeds",
    "synced_gpus",
)


def _setting(model: Any, options: dict[str, Any], name: str) -> Any:
    configs = options.get("generation_config"), model.generation_config
    values = options.get(name), *(getattr(config, name, None) for config in configs)
    return next((value for value in values if value is not None), None)


def _suits(model: Any, options: dict[str, Any]) -> bool:
    cache = options.get("cache", options.get("past_key_values"))
    return (
        (
            _setting(model, options, "cache_implementation") == "static"
            or getattr(cache, "is_compileable", False)
        )
        and not model.config.is_encoder_decoder
        and not any(torch.is_tensor(value := options.get(name)) or value for name in _FOREIGN)
        and not any(torch.is_tensor(options[name]) for name in options.keys() - _GROWING)
    )


@contextmanager
def _host_draws_following(device: torch.device) -> Iterator[None]:
    """The device's generator still decides the tokens, so all hosts under SPMD pick the same."""
    with torch.random.fork_rng(devices=[], device_type="xla"):
        torch.default_generator.manual_seed(rng.get_rng_state(device))
        torch.rand((), device=device)
        yield


def generate(original: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    ids = arguments[0] if arguments else options.get("inputs", options.get("input_ids"))
    if not (ids is not None and is_xla(ids) and len(arguments) <= 1 and _suits(model, options)):
        return original(model, *arguments, **options)

    growing = {name: options[name].cpu() for name in _GROWING if options.get(name) is not None}
    samples = _setting(model, options, "do_sample")
    with _host_draws_following(ids.device) if samples else nullcontext():
        result = original(model, *(it.cpu() for it in arguments), **{**options, **growing})
    if torch.is_tensor(result):
        return result.to(ids.device)
    for name, value in list(result.items()):
        if torch.is_tensor(value) or isinstance(value, tuple):
            result[name] = tree_map_only(torch.Tensor, lambda it: it.to(ids.device), value)
    return result
