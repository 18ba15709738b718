"""sentence-transformers: `encode` and the trainer pad their batches to a bucket."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch

from podling.data import buckets
from podling.integrations import transformers_batches as trainers
from podling.integrations import transformers_padding as padding
from podling.integrations.import_hooks import patch

_ENCODER = "sentence_transformers.sentence_transformer"
# Each leaves the tokens apart, or pools them under the mask.
_MODULES = (
    "sentence_transformers.base.model",
    *(f"sentence_transformers.base.modules.{it}" for it in ("dense", "normalize", "transformer")),
    *(f"{_ENCODER}.modules.{it}" for it in ("dropout", "layer_norm", "pooling")),
)
# These use only the sentences' embeddings.
_LOSS_FILES = """angle batch_ contrastive cosent cosine_similarity distill_kl_div margin_mse
    matryoshka mse multiple_negatives_ online_contrastive softmax triplet"""
_LOSSES = (*(f"{_ENCODER}.losses.{it}" for it in _LOSS_FILES.split()), "torch.nn.modules.loss")
_NOT_FOR_THE_MODEL = ("modality", "prompt_length", "task")

_is_encoding = ContextVar("is_encoding", default=False)


def _has_known_encoder(model: Any) -> bool:
    return padding.is_known(getattr(model[0], "model", None))


def _tokens(features: dict[str, Any]) -> dict[str, Any]:
    return {name: it for name, it in features.items() if name not in _NOT_FOR_THE_MODEL}


def _pad(model: Any, features: dict[str, Any], longest: padding.Lengths = ()) -> dict[str, Any]:
    padded = padding.pad(model[0].model, _tokens(features), longest, may_cache=False)
    return features | (padded or {})


@patch(f"{_ENCODER}.model", "SentenceTransformer._inference")
def _encode(original: Callable[..., Any], model: Any, inputs: list[Any], **options: Any) -> Any:
    device = model._resolve_inference_device(options.get("device"))
    if not (
        device.type == "xla"
        and inputs
        and options["output_value"] == "sentence_embedding"
        and buckets.are_enabled()
        and _has_known_encoder(model)
        and padding.runs_known_code(model, _MODULES)
    ):
        return original(model, inputs, **options)
    # Copies of the shortest sentence sort last, and fill the last batch to a bucket of rows.
    rows = len(inputs) % options["batch_size"]
    size = buckets.bucket(rows) if rows > 4 else rows
    copies = [min(inputs, key=model._input_length)] * (min(size, options["batch_size"]) - rows)
    token = _is_encoding.set(True)
    try:
        # On the device, putting the rows back in order would be a program for each order.
        embeddings = original(model, inputs + copies, **options | {"save_to_cpu": True})
    finally:
        _is_encoding.reset(token)
    embeddings = embeddings[: len(inputs)]
    with torch.inference_mode():
        return embeddings if options["save_to_cpu"] else embeddings.to(device)


@patch("sentence_transformers.base.model", "BaseModel.preprocess")
def _preprocess(original: Callable[..., Any], model: Any, *arguments: Any, **options: Any) -> Any:
    features = original(model, *arguments, **options)
    is_padded = _is_encoding.get() and trainers.is_inherited(model, "preprocess")
    return _pad(model, dict(features)) if is_padded else features


@patch("sentence_transformers.base.trainer", "BaseTrainer.collect_features")
def _collect_features(original: Callable[..., Any], trainer: Any, inputs: Any) -> Any:
    columns, labels = original(trainer, inputs)
    model, loss = trainer.model, trainer.loss
    losses = loss.values() if isinstance(loss, dict) else [loss]
    if not (
        trainers.may_pad(trainer)
        and trainers.is_inherited(trainer, "compute_loss")
        and _has_known_encoder(model)
        and all(padding.runs_known_code(it, _MODULES + _LOSSES) for it in (model, *losses))
    ):
        return columns, labels
    lengths = [padding.lengths_of(model[0].model, _tokens(it)) for it in columns]
    own = tuple(it[0] for it in lengths if it) if all(lengths) else None
    seen = {it for it in trainers.lengths_of_replicas(own) if len(it) == len(columns)}
    if own is None:
        return columns, labels
    longest = trainers.longest_of(seen)
    return [_pad(model, it, (size,)) for it, size in zip(columns, longest, strict=True)], labels
