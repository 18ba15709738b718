"""Transformers: masks that a fused kernel takes, and both kinds of FSDP."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch

from podling import _engine
from podling.distributed.fsdp import XlaFullyShardedDataParallel
from podling.integrations.import_hooks import on_import, patch
from podling.runtime.attention_masks import structured_mask
from podling.runtime.devices import is_xla
from podling.spmd import fsdp


def _describe(function: Callable[..., Any], parts: dict[str, Any]) -> bool:
    """Adds the conditions of one of Transformers' mask functions. False if it is not known."""
    if getattr(function, "__module__", None) != "transformers.masking_utils":
        return False
    held = inspect.getclosurevars(function).nonlocals
    match function.__qualname__.partition(".")[0], held:
        case "causal_mask_function", _:
            parts["is_causal"] = True
        case "bidirectional_mask_function", _:
            pass
        case "and_masks", {"mask_functions": functions}:
            return all(_describe(it, parts) for it in functions)
        case "sliding_window_overlay", {"sliding_window": int(size)} if size > 0:
            parts["window"] = min(size, parts.get("window", size))
        case "packed_sequence_mask_function", {"packed_sequence_mask": ids}:
            is_first = "key_segments" not in parts
            parts["query_segments"] = parts["key_segments"] = ids
            return is_first
        case "remap_positions_for_packed_sequence", {"mask_function": inner}:
            # Within one of the packed sequences, positions differ as indices do.
            return "key_segments" not in parts and _describe(inner, parts)
        case _:
            return False
    return True


def _sdpa_mask(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    device, padding = torch.device(options.get("device", "cpu")), options.get("attention_mask")
    length = options.get("kv_length")
    parts: dict[str, Any] = {}
    is_whole = (
        device.type == "xla"
        and not torch.compiler.is_compiling()
        and not arguments
        and all(
            type(options.get(it)) is int and options[it] == 0 for it in ("q_offset", "kv_offset")
        )
        and (padding is None or (padding.shape[1:] == (length,) and padding.dtype == torch.bool))
        and _describe(options.get("mask_function", original), parts)
    )
    rows = options.get("q_length")
    if not is_whole or not rows or not length or ("window" in parts and "is_causal" not in parts):
        return original(*arguments, **options)
    needs_none = padding is None and parts.keys() <= {"is_causal"}
    if needs_none or (parts and rows != length):
        return original(**options)
    mask = structured_mask((rows, length), device, kept_keys=padding, **parts)
    assert mask is not None
    return mask.expand(options["batch_size"], 1, rows, length)


def _register_sdpa_mask(module: Any) -> None:
    masks = module.AttentionMaskInterface
    masks.register("sdpa", functools.partial(_sdpa_mask, masks()["sdpa"]))


@patch("transformers.masking_utils", "find_packed_sequence_indices")
def _find_packed_sequences(original: Callable[..., Any], position_ids: torch.Tensor) -> Any:
    """Transformers reads the device to learn whether anything is packed."""
    if not is_xla(position_ids) or torch.compiler.is_compiling():
        return original(position_ids)
    slopes = _engine.slopes(position_ids)
    if position_ids.size(-1) == 1 or (slopes and slopes[-1] == 1):
        return None
    starts = position_ids.diff(prepend=position_ids[:, :1] - 1) != 1
    return starts.cumsum(-1)


@patch("transformers.integrations.sdpa_attention", "use_gqa_in_sdpa")
def _use_gqa(original: Callable[..., bool], mask: Any, key: torch.Tensor, *arguments: Any) -> bool:
    """Transformers repeats the keys if there is a mask, for the sake of CUDA's kernels."""
    return original(None if is_xla(key) else mask, key, *arguments)


@patch("transformers.integrations.tpu", "wrap_model_xla_fsdp")
def _shard_in_place(original: Any, model: Any, *arguments: Any, **options: Any) -> Any:
    # Trainer creates no optimizer for a model that FSDPv2 has wrapped, and would save it under the
    # wrappers' names, which neither resuming nor from_pretrained reads.
    if not getattr(model, "_is_sharded_in_place", False):  # train() may be called again
        model = fsdp.dissolve(original(model, *arguments, **options))
        model._is_sharded_in_place = True
    return model


@patch("transformers.trainer", "Trainer._wrap_model")
def _adopt_wrapper(original: Any, trainer: Any, *arguments: Any, **options: Any) -> Any:
    # Trainer creates an optimizer only for a model that is its own.
    model = original(trainer, *arguments, **options)
    if isinstance(model, XlaFullyShardedDataParallel) and model.module.module is trainer.model:
        trainer.model = trainer.model_wrapped = model
    return model


@patch("kernels._internals.layer.kernelize", "_validate_device_type", everywhere=False)
def _accept_xla(original: Callable[[str], None], kind: str) -> None:
    # Transformers looks for hub kernels in train() and eval(), and raises for a device that it does
    # not know. Past this check it finds none for xla, and keeps the model's own layers.
    if kind != "xla":
        original(kind)


on_import("transformers.masking_utils", _register_sdpa_mask)
