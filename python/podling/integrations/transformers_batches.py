"""Transformers: batches of varying lengths are padded where they enter a model or a `Trainer`."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from podling.data import buckets
from podling.distributed import batches, exchange
from podling.integrations import transformers_outputs
from podling.integrations import transformers_padding as padding
from podling.integrations.import_hooks import patch
from podling.integrations.transformers_padding import Lengths
from podling.runtime import ranks, steps
from podling.runtime.devices import is_xla

_TRAINERS = ("podling.", "sentence_transformers.", "transformers.", "trl.")


@patch("peft.peft_model", "PeftModel.__call__")
@patch("transformers.modeling_utils", "PreTrainedModel.__call__")
def _call(original: Callable[..., Any], model: Any, /, *arguments: Any, **options: Any) -> Any:
    ids = arguments[0] if arguments else options.get("input_ids")
    is_plain = is_xla(ids) and len(arguments) + ("input_ids" in options) == 1
    if is_plain and buckets.are_enabled():
        inputs = {**options, "input_ids": ids}
        lengths = padding.lengths_of(model, inputs)
        # The first lengths stay exact: they may be the only ones, and a call that is repeated, as
        # by checkpointing, must have the same shapes.
        is_other = lengths and not buckets.are_first(model, model.training, lengths)
        if lengths and is_other and (padded := padding.pad(model, inputs)):
            rows = len(inputs["input_ids"])
            return transformers_outputs.crop(original(model, **padded), rows, lengths)
    return original(model, *arguments, **options)


def is_inherited(trainer: Any, *methods: str) -> bool:
    return all(padding.comes_from(getattr(trainer, name), _TRAINERS) for name in methods)


def may_pad(trainer: Any) -> bool:
    """The same on every replica."""
    is_on_xla = trainer.args.device.type == "xla"
    return is_on_xla and buckets.are_enabled() and trainer.compute_loss_func is None


def lengths_of_replicas(lengths: Lengths | None) -> set[Lengths]:
    """Replicas take one bucket, because a TPU may hang if their programs differ."""
    if ranks.world_size() == 1:
        return {lengths} if lengths else set()
    messages = exchange.gather("the lengths of a batch", json.dumps(lengths).encode())
    return {tuple(it) for it in map(json.loads, messages) if it}


def longest_of(lengths: set[Lengths]) -> Lengths:
    return tuple(map(max, zip(*lengths, strict=True)))


def have_varied(trainer: Any, lengths: set[Lengths], key: str = "inputs") -> bool:
    """A checkpoint keeps the answer, so that a resumed run draws dropout for the same shapes."""
    is_training, saved = trainer.model.training, trainer.state.stateful_callbacks
    answers = [buckets.have_varied(trainer.model, (key, is_training), it) for it in lengths]
    if is_training and any(answers):
        saved["PodlingBuckets"] = {}
    return any(answers) or (is_training and "PodlingBuckets" in saved)


def crop_outputs(result: Any, inputs: Mapping[str, Any], lengths: Lengths | None) -> Any:
    """`compute_loss` gives a loss, or a loss and the model's outputs."""
    if lengths and isinstance(result, tuple) and isinstance(result[1], Mapping):
        transformers_outputs.crop(result[1], len(inputs["input_ids"]), lengths)
    return result


@patch("transformers.trainer", "Trainer.compute_loss")
def _compute_loss(
    original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *rest: Any, **options: Any
) -> Any:
    lengths = padded = None
    is_own = model is trainer.model or model is trainer.model_wrapped
    if is_own and may_pad(trainer) and padding.is_known(trainer.model):
        lengths = padding.lengths_of(trainer.model, inputs)
        # Other calls may be one replica's alone.
        in_step = trainer.is_in_train and model.training and is_inherited(trainer, "compute_loss")
        seen = lengths_of_replicas(lengths) if in_step else {lengths} if lengths else set()
        if have_varied(trainer, seen) and lengths:
            padded = padding.pad(trainer.model, inputs, longest_of(seen))
    result = original(trainer, model, padded or inputs, *rest, **options)
    return crop_outputs(result, inputs, lengths) if padded else result


def _on_host(batch: Any, *names: str) -> Any:
    return {**batch, **{name: batch[name].cpu() for name in names if is_xla(batch.get(name))}}


def _counts_on_host(trainer: Any, batch: Any, name: str) -> bool:
    """On the device, a count of tokens would put the exact length into the step's program."""
    tensor = batch.get(name) if isinstance(batch, Mapping) else None
    if tensor is None or not (is_xla(tensor) and tensor.dim() == 2 and buckets.are_enabled()):
        return False
    lengths = (tensor.size(1),)
    return buckets.is_readable(tensor) and (
        type(trainer).__module__.startswith("trl.")
        or buckets.have_varied(trainer.model, (name, trainer.model.training), lengths)
    )


@patch("transformers.trainer", "Trainer._get_num_items_in_batch")
def _count_labels(
    original: Callable[..., Any], trainer: Any, batch_samples: Any, device: Any
) -> Any:
    samples = [
        _on_host(it, "labels") if _counts_on_host(trainer, it, "labels") else it
        for it in batch_samples
    ]
    return original(trainer, samples, device)


@patch("transformers.trainer", "Trainer._track_num_input_tokens")
def _count_tokens(original: Callable[..., None], trainer: Any, inputs: Any) -> None:
    is_counted = trainer.args.include_num_input_tokens_seen == "non_padding"
    if is_counted and _counts_on_host(trainer, inputs, "input_ids"):
        inputs = _on_host(inputs, "input_ids", "attention_mask")
    original(trainer, inputs)


@patch("transformers.trainer", "Trainer.prediction_step")
def predict(original: Callable[..., Any], trainer: Any, *arguments: Any, **options: Any) -> Any:
    """Crops the predictions apart from the model's program."""
    is_wrapped = not padding.is_known(trainer.model)
    if is_wrapped or not may_pad(trainer) or not is_inherited(trainer, "compute_loss"):
        return original(trainer, *arguments, **options)
    token = transformers_outputs.accepts_views.set(padding.runs_known_code(trainer.model))
    try:
        loss, logits, labels = original(trainer, *arguments, **options)
    finally:
        transformers_outputs.accepts_views.reset(token)

    def copy(view: torch.Tensor) -> torch.Tensor:
        # Logits that the user reduces first may be too large to download.
        if trainer.preprocess_logits_for_metrics or trainer.args.batch_eval_metrics:
            return view.contiguous()
        return view.cpu().to(view.device)

    def is_cropped(it: Any) -> bool:
        return is_xla(it) and it.untyped_storage().nbytes() > it.nbytes

    if any(map(is_cropped, tree_leaves(logits))):
        steps.sync()
        logits = tree_map_only(is_cropped, copy, logits)
    return loss, logits, labels


@patch("transformers.trainer_pt_utils", "EvalLoopContainer.add")
def _collect_on_host(original: Callable[..., None], container: Any, tensors: Any) -> None:
    # It joins each batch to those before, which on the device is another program every time.
    original(container, batches.to_cpu(tensors))
