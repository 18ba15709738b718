"""Whisper and `Seq2SeqTrainer` trim and pad generated tokens, which they do here on the host."""

from collections.abc import Callable
from typing import Any

import torch

from podling.distributed.batches import to_cpu
from podling.integrations.generation.transfers import moved
from podling.integrations.import_hooks import patch

_WHISPER = "transformers.models.whisper.generation_whisper"


@patch("transformers.trainer_seq2seq", "Seq2SeqTrainer._pad_tensors_to_max_len")
def _pad_predictions(
    original: Callable[..., torch.Tensor], trainer: Any, tensor: torch.Tensor, max_length: int
) -> torch.Tensor:
    return original(trainer, to_cpu(tensor), max_length).to(tensor.device)


@patch(_WHISPER, "WhisperGenerationMixin._postprocess_outputs")
def _download_tokens(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    tokens, outputs = original(*arguments, **options)
    return to_cpu(tokens), outputs


@patch(_WHISPER, "_pad_to_max_length")
def _join_segments(
    original: Callable[..., Any],
    current_segments: Any,
    pad_token_id: int,
    device: torch.device,
    **options: Any,
) -> Any:
    if torch.device(device).type != "xla":
        return original(current_segments, pad_token_id, device, **options)
    return moved(original(current_segments, pad_token_id, "cpu", **moved(options, "cpu")), device)


@patch(_WHISPER, "WhisperGenerationMixin.generate")
def _upload_segments(
    original: Callable[..., Any], model: Any, *arguments: Any, **options: Any
) -> Any:
    result = original(model, *arguments, **options)
    if isinstance(result, dict) and model.device.type == "xla":
        for segments in result.get("segments", ()):
            for segment in segments:
                segment["tokens"] = segment["tokens"].to(model.device)
    return result
