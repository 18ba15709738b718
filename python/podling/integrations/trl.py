"""TRL: its trainers' batches are padded to a bucket, and GRPO prepares its own on the host."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from podling.data import buckets
from podling.distributed import batches, exchange
from podling.integrations import transformers_batches as trainers
from podling.integrations import transformers_padding as padding
from podling.integrations.import_hooks import patch
from podling.integrations.transformers_padding import Lengths
from podling.runtime import ranks, steps

_SFT, _DPO, _GRPO = (f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "grpo"))
_DPO_FIELDS = ("completion_mask", "ref_chosen_logps", "ref_rejected_logps")
_GRPO_LOGPS = ("old_per_token_logps", "ref_per_token_logps")
_GRPO_FIELDS = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", *_GRPO_LOGPS}
_GRPO_FIELDS |= {"advantages", "num_items_in_batch", "tool_mask"}
_GRPO_METHODS = (
    "_calculate_rewards",
    "_generate",
    "_generate_and_score_completions",
    "_generate_single_turn",
    "_get_per_token_logps_and_entropies",
)


class _ReadingAccelerator:
    """Reads what is gathered. TRL makes metrics of it, which on the device are a program each."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._accelerator, name)

        def read(*arguments: Any, **options: Any) -> Any:
            steps.sync()  # so that the collective is the same program on every replica
            return batches.to_cpu(found(*arguments, **options))

        return read if name in ("gather", "gather_for_metrics", "reduce") else found


class _HostAccelerator(_ReadingAccelerator):
    """GRPO makes its tensors on its accelerator's device."""

    device = torch.device("cpu")

    @staticmethod
    def gather(tensor: torch.Tensor) -> torch.Tensor:
        rows = torch.atleast_1d(tensor)
        return exchange.mesh_reduce("gather", rows, torch.cat) if ranks.world_size() > 1 else rows


@contextmanager
def _using(trainer: Any, kind: type[_ReadingAccelerator]) -> Iterator[None]:
    accelerator = trainer.accelerator
    trainer.accelerator = kind(accelerator)
    try:
        yield
    finally:
        trainer.accelerator = accelerator


def _may_pad(trainer: Any) -> bool:
    reference = getattr(trainer, "ref_model", None)
    models = [trainer.model] if reference is None else [trainer.model, reference]
    return trainers.may_pad(trainer) and all(map(padding.is_known, models))


def _pad(trainer: Any, inputs: Mapping[str, Any]) -> tuple[dict[str, Any] | None, Lengths | None]:
    """A batch for the model and its reference, and its lengths before. Every replica calls it."""
    lengths = padding.lengths_of(trainer.model, inputs)
    seen = trainers.lengths_of_replicas(lengths)
    # Unless it is told otherwise, TRL pads a batch to its longest row.
    may_be_fixed = trainer.args.pad_to_multiple_of is not None
    if (may_be_fixed and not trainers.have_varied(trainer, seen)) or not lengths:
        return None, None
    longest, reference = trainers.longest_of(seen), getattr(trainer, "ref_model", None)
    padded = padding.pad(trainer.model, inputs, longest, may_cache=False)
    if padded and reference is not None:
        other = padding.pad(reference, inputs, longest, may_cache=False)
        if not other or other["input_ids"].shape != padded["input_ids"].shape:
            return None, None
    return padded, lengths


@patch(_SFT, "SFTTrainer.compute_loss")
@patch(_DPO, "DPOTrainer._compute_loss")
@patch(_DPO, "DPOTrainer.compute_ref_log_probs")
def _on_padded_batch(
    original: Callable[..., Any], trainer: Any, model: Any, inputs: Any, *rest: Any, **options: Any
) -> Any:
    if not _may_pad(trainer):
        return original(trainer, model, inputs, *rest, **options)
    own = {name: inputs[name] for name in _DPO_FIELDS if name in inputs}
    padded, lengths = _pad(trainer, {k: v for k, v in inputs.items() if k not in own})
    if padded and "completion_mask" in own:
        size = padded["input_ids"].size(1)
        own["completion_mask"] = buckets.pad_right(own["completion_mask"], size, 0)
    with _using(trainer, _ReadingAccelerator):
        result = original(trainer, model, padded | own if padded else inputs, *rest, **options)
    return trainers.crop_outputs(result, inputs, lengths) if padded else result


patch(_SFT, "SFTTrainer.prediction_step")(trainers.predict)
patch(_DPO, "DPOTrainer.prediction_step")(trainers.predict)


@patch(_GRPO, "GRPOTrainer._prepare_inputs")
def _prepare_on_host(original: Callable[..., Any], trainer: Any, generation_batch: Any) -> Any:
    """It trims, counts, scores and shuffles its completions, in new shapes at every step."""
    is_plain = not (trainer.use_vllm or trainer._is_vlm or trainer.tools or trainer.rollout_func)
    is_plain = is_plain and trainers.is_inherited(trainer, *_GRPO_METHODS)
    if not (is_plain and trainers.may_pad(trainer)):
        return original(trainer, generation_batch)
    with _using(trainer, _HostAccelerator):
        inputs = original(trainer, generation_batch)
    return batches.map_tensors(inputs, lambda it, _: it.to(trainer.args.device))


@patch(_GRPO, "gather", everywhere=False)
def _gather_rewards(original: Callable[..., Any], rewards: torch.Tensor) -> torch.Tensor:
    is_on_host = rewards.is_cpu and ranks.replicated()
    return _HostAccelerator.gather(rewards) if is_on_host else original(rewards)


@patch(_GRPO, "unwrap_model_for_generation", everywhere=False)
@contextmanager
def _generating(
    original: Callable[..., Any], model: Any, accelerator: Any, **options: Any
) -> Iterator[Any]:
    with original(model, accelerator, **options) as unwrapped:
        if isinstance(accelerator, _HostAccelerator):
            yield SimpleNamespace(generate=lambda **inputs: unwrapped.generate(**inputs).cpu())
        else:
            yield unwrapped


@patch(_GRPO, "GRPOTrainer._get_per_token_logps_and_entropies")
def _score(
    original: Callable[..., Any],
    trainer: Any,
    model: Any,
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor,
    logits_to_keep: int,
    *rest: Any,
    **options: Any,
) -> Any:
    if not isinstance(trainer.accelerator, _HostAccelerator):
        logps, *others = original(
            trainer, model, input_ids, attention_mask, logits_to_keep, *rest, **options
        )
        # Unlike the padding's, a prompt's log-probabilities could overflow before they are masked.
        mask = getattr(trainer.accelerator, "is_completion", None)
        return logps if mask is None else logps.masked_fill(~mask, 0), *others
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    inputs = _pad(trainer, inputs)[0] or inputs
    ids, mask = (inputs[it].to(trainer.args.device) for it in ("input_ids", "attention_mask"))
    logps, *others = original(trainer, model, ids, mask, ids.size(1) - 1, *rest, **options)
    end = input_ids.size(1) - 1
    return logps.cpu()[:, end - logits_to_keep : end], *others


@patch(_GRPO, "GRPOTrainer._compute_loss")
def _compute_grpo_loss(original: Callable[..., Any], trainer: Any, model: Any, inputs: Any) -> Any:
    """Padding a prompt would move its tokens. So all of it but the first joins the completion,
    which is padded on the right, and `tool_mask` keeps those tokens out of the loss."""
    is_known = inputs.keys() <= _GRPO_FIELDS and not trainer.use_vllm
    if not (is_known and _may_pad(trainer) and trainers.is_inherited(trainer, *_GRPO_METHODS)):
        return original(trainer, model, inputs)
    host = batches.to_cpu(inputs)
    whole = {
        "input_ids": torch.cat([host["prompt_ids"], host["completion_ids"]], 1),
        "attention_mask": torch.cat([host["prompt_mask"], host["completion_mask"]], 1),
    }
    whole = _pad(trainer, whole)[0] or whole
    prompt, completion = host["prompt_ids"].size(1), host["completion_ids"].size(1)
    if completion == 1:  # whose metrics TRL does not mask
        return original(trainer, model, inputs)
    margins = prompt - 1, whole["input_ids"].size(1) - prompt - completion
    host["tool_mask"] = host["completion_mask"] * host.get("tool_mask", 1)
    host |= {
        name: F.pad(host[name], margins) for name in (*_GRPO_LOGPS, "tool_mask") if name in host
    }
    for name, tokens in (("ids", whole["input_ids"]), ("mask", whole["attention_mask"])):
        host[f"prompt_{name}"], host[f"completion_{name}"] = tokens[:, :1], tokens[:, 1:]
    padded = {name: it.contiguous().to(trainer.args.device) for name, it in host.items()}
    with _using(trainer, _ReadingAccelerator):
        trainer.accelerator.is_completion = padded["tool_mask"] != 0  # for _score
        return original(trainer, model, padded)
