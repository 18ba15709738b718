"""Which calls of a Transformers model give the same results with masked tokens on their right."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from podling.data import buckets
from podling.distributed.fsdp import XlaFullyShardedDataParallel

# A test compares every head of each with and without padding. Others mix positions in spite of the
# mask (FNet, ConvBERT, DeBERTa), attend in blocks, or give their experts a share of the length.
MODEL_TYPES = frozenset(
    """albert bart bert bloom camembert cohere cohere2 deepseek_v3 distilbert
    electra falcon gemma gemma2 gemma3_text glm glm4 gpt2 gpt_bigcode gpt_neox gpt_oss gptj granite
    llama m2m_100 mbart ministral mistral mixtral modernbert mpnet mt5 olmo olmo2 olmo3 olmoe opt
    pegasus phi phi3 qwen2 qwen2_moe qwen3 qwen3_moe roberta smollm3 stablelm starcoder2 t5 umt5
    xlm-roberta""".split()  # noqa: SIM905
)
# Not question answering, whose loss is a softmax over the positions, masked or not.
_PER_TOKEN_HEADS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForTokenClassification")
_HARMLESS_OPTIONS = {
    "num_items_in_batch",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "use_cache",
}
_PER_TOKEN_LAYERS = (
    *(nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity),
    *(nn.GELU, nn.ReLU, nn.SiLU, nn.Sigmoid, nn.Tanh, nn.Sequential, nn.Module),
)
# Where the code that a padded batch meets may come from.
_KNOWN_FORWARDS = (
    "accelerate.hooks",
    "accelerate.utils.operations",
    "kernels.",
    "peft.peft_model",
    "peft.tuners.lora.",
    "peft.tuners.tuners_utils",
    "peft.utils.other",
    "podling.",
    "torch.amp.",
    "torch.utils._contextlib",
    "transformers.",
    "trl.trainer.utils",
)
_KNOWN_HOOKS = (
    "peft.peft_model",
    "peft.utils.other",
    "podling.",
    "transformers.modeling_utils",
    "transformers.utils.output_capturing",
)
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# Those of the input, and for an encoder-decoder model also of the target.
Lengths = tuple[int, ...]


def _origins(function: Any) -> Iterator[str]:
    """The modules that define a callable, and whatever it wraps."""
    while function is not None:
        function = function.func if isinstance(function, functools.partial) else function
        yield getattr(function, "__globals__", {}).get("__name__") or type(function).__module__
        function = getattr(function, "__wrapped__", None)


def comes_from(function: Callable[..., Any], modules: tuple[str, ...]) -> bool:
    return all(origin.startswith(modules) for origin in _origins(function))


@functools.lru_cache(1024)
def _is_known_forward(forward: Any, others: tuple[str, ...]) -> bool:
    is_layer = any(forward is layer.forward for layer in _PER_TOKEN_LAYERS)
    return is_layer or comes_from(forward, _KNOWN_FORWARDS + others)


def runs_known_code(model: nn.Module, others: tuple[str, ...] = ()) -> bool:
    """A layer or a hook of the user's own would see the padding, as would NEFTune's."""
    hooks = [vars(nn.modules.module)["_global" + name] for name in _HOOK_TABLES]
    for module in model.modules():
        state = vars(module)
        if not _is_known_forward(type(module).forward, others):
            return False
        replaced = (state[name] for name in ("forward", "_loss_function") if name in state)
        if not all(comes_from(it, _KNOWN_FORWARDS + others) for it in replaced):
            return False
        hooks += (state[name] for name in _HOOK_TABLES if state[name])
    return all(comes_from(hook, _KNOWN_HOOKS) for table in hooks for hook in table.values())


def _without_adapters(model: Any) -> Any:
    if isinstance(model, XlaFullyShardedDataParallel):
        model = model.module.module
    return model.get_base_model() if type(model).__module__ == "peft.peft_model" else model


def _fields(model: Any) -> dict[str, tuple[int, int]] | None:
    """For each input with a value per token, which of the lengths it has and what pads it."""
    kind, config = type(model), getattr(model, "config", None)
    is_library = kind.__module__.startswith("transformers.models.")
    if config is None or not is_library or config.model_type not in MODEL_TYPES:
        return None
    has_pad = config.pad_token_id is not None and 0 <= config.pad_token_id < config.vocab_size
    pad = config.pad_token_id if has_pad else 0
    fields = {"input_ids": (0, pad), "attention_mask": (0, 0)}
    if config.is_encoder_decoder:
        target = {"labels": -100, "decoder_input_ids": pad, "decoder_attention_mask": 0}
        fields |= {name: (1, value) for name, value in target.items()}
        return fields if kind.__name__.endswith("ForConditionalGeneration") else None
    fields |= {"token_type_ids": (0, 0), "position_ids": (0, 0)}
    if kind.__name__.endswith(_PER_TOKEN_HEADS):
        return fields | {"labels": (0, -100)}
    if kind.__name__.endswith("ForSequenceClassification"):
        return fields if has_pad else None  # by which a decoder finds a row's last token
    return fields if model.base_model is model or kind.__name__.endswith("EncoderModel") else None


def is_known(model: Any) -> bool:
    return _fields(_without_adapters(model)) is not None


def _setting(config: Any, inputs: Mapping[str, Any], name: str) -> Any:
    return getattr(config, name, None) if inputs.get(name) is None else inputs[name]


def lengths_of(model: Any, inputs: Mapping[str, Any]) -> Lengths | None:
    """None unless the model and all of its inputs are known. It reads no tensor."""
    model = _without_adapters(model)
    if (fields := _fields(model)) is None:
        return None
    config, lengths = model.config, dict[int, int]()
    for name, value in inputs.items():
        if value is None or value is False or name in _HARMLESS_OPTIONS:
            continue
        if name in fields:
            if not (type(value) is torch.Tensor and value.dim() == 2 and value.numel()):
                return None
            length = lengths.setdefault(fields[name][0], value.size(1))
            if value.size(1) != length or value.requires_grad:
                return None
        elif name != "labels":  # of whole rows
            return None
    setting = functools.partial(_setting, config, inputs)
    is_packed = inputs.get("position_ids") is not None and inputs.get("attention_mask") is None
    if (
        inputs.get("input_ids") is None
        or len(lengths) != 1 + bool(config.is_encoder_decoder)
        or is_packed
        or not setting("return_dict")
        or setting("output_attentions")
        # A cropped copy is not on the way to the loss, so it would have no gradient.
        or (setting("output_hidden_states") and torch.is_grad_enabled())
    ):
        return None
    return tuple(lengths[side] for side in sorted(lengths))


def _size(config: Any, keeps_cache: bool, length: int, longest: int) -> int:
    limits = [getattr(config, "max_position_embeddings", None)]
    ropes = getattr(config, "rope_parameters", None) or {}
    for rope in [ropes] if "rope_type" in ropes else filter(None, ropes.values()):
        if "dynamic" in rope["rope_type"]:  # its frequencies follow the lengths that it has seen
            return length
        if rope["rope_type"] == "longrope":  # which has other frequencies beyond
            limits.append(rope["original_max_position_embeddings"])
    if keeps_cache and (window := getattr(config, "sliding_window", None)):
        if length >= window:  # padding would push tokens out of the cache
            return length
        limits.append(window - 1)
    return min([buckets.bucket(longest), *(it for it in limits if it and it >= length)])


def _sees_padding(config: Any, mask: torch.Tensor | None) -> bool:
    """Under an additive mask, a query with all its keys masked attends to every position."""
    is_additive = config._attn_implementation == "eager" or config.is_encoder_decoder
    if mask is None or not (is_additive or config.model_type in ("falcon", "mt5", "t5", "umt5")):
        return False
    is_masked, window = mask.cpu() == 0, getattr(config, "sliding_window", None)
    return bool(is_masked[:, 0].any() or (window and is_masked.sum(1).max() >= window))


def pad(
    model: Any, inputs: Mapping[str, Any], longest: Lengths = (), may_cache: bool = True
) -> dict[str, Any] | None:
    """The inputs in the buckets of their lengths, or of the `longest`. None if they need no
    padding, or if it might change a result."""
    core = _without_adapters(model)
    if (lengths := lengths_of(model, inputs)) is None:
        return None
    config, ids, fields = core.config, inputs["input_ids"], _fields(core) or {}
    keeps_cache = may_cache and bool(_setting(config, inputs, "use_cache"))
    pairs = zip(lengths, longest or lengths, strict=True)
    sizes = tuple(_size(config, keeps_cache, *pair) for pair in pairs)
    masks = inputs.get("attention_mask"), inputs.get("decoder_attention_mask")
    if (
        (sizes == lengths and masks[0] is not None)
        or config._attn_implementation not in ("eager", "sdpa")
        or not runs_known_code(model)
        or any(_sees_padding(config, mask) for mask in masks)
    ):
        return None
    padded = dict(inputs)
    if masks[0] is None:
        padded["attention_mask"] = torch.ones(ids.shape, dtype=torch.long).to(ids.device)
    for name, (side, value) in fields.items():
        if padded.get(name) is not None:
            padded[name] = buckets.pad_right(padded[name], sizes[side], value)
    return padded
