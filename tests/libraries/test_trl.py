"""TRL's trainers, as its quick-starts call them, against their own runs on the CPU."""

import pytest
import torch

from support import tiny_text
from support.parity import no_fallback
from support.tiny_text import arguments, assert_same_logs, llama, logs, sentences, train

pytestmark = pytest.mark.long


def trainer_of(name, device, folder, columns, model=None, extra=None, **options):
    import trl
    from datasets import Dataset

    options = {"num_train_epochs": 1, "learning_rate": 1e-3} | options
    (model or llama()).save_pretrained(folder / "model")
    trainer = getattr(trl, f"{name}Trainer")(
        str(folder / "model"),
        args=getattr(trl, f"{name}Config")(**arguments(device, folder, **options)),
        train_dataset=Dataset.from_dict(columns),
        processing_class=tiny_text.tokenizer(),
        **extra or {},
    )
    if name != "GRPO":  # on xla, Accelerate would shuffle with another generator
        trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer


def compare(make):
    """The compiles of each step."""
    expected = make("cpu")
    train(expected)
    with no_fallback():
        actual = make("xla")
        counts = train(actual)
    print(counts)
    assert_same_logs(logs(actual), logs(expected))
    return counts


def sft(device, folder, **options):
    from peft import LoraConfig

    texts, lora = {"text": sentences(16, 64, 79)}, {"peft_config": LoraConfig()}
    return trainer_of("SFT", device, folder, texts, extra=lora, per_device_train_batch_size=2, **options)


def test_sft_with_lora_stops_compiling(tmp_path):
    counts = compare(lambda device: sft(device, tmp_path, bf16=False))
    assert sum(counts) <= 16
    assert not any(counts[2:])


def test_sft_stops_compiling_under_autocast_and_accumulation(tmp_path):
    counts = train(sft("xla", tmp_path, gradient_accumulation_steps=2))
    print(counts)
    assert not any(counts[2:])


def test_dpo_stops_compiling(tmp_path):
    pairs = {"prompt": [it + " " for it in sentences(16, 20, 24)]}
    pairs |= {"chosen": sentences(16, 44, 55, 1), "rejected": sentences(16, 30, 55, 2)}
    options = {"bf16": False, "per_device_train_batch_size": 2}
    counts = compare(lambda device: trainer_of("DPO", device, tmp_path, pairs, **options))
    assert not any(counts[2:])
