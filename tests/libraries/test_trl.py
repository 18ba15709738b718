"""TRL's trainers, as its quick-starts call them, against their own runs on the CPU."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import podling
import torch_xla.runtime as xr
from support import tiny_text
from support.jobs import run_script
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
    assert_same_logs(logs(actual), logs(expected))
    return counts


def sft(device, folder, texts=None, **options):
    from peft import LoraConfig

    columns, lora = {"text": texts or sentences(16, 64, 79)}, {"peft_config": LoraConfig()}
    options = {"per_device_train_batch_size": 2} | options
    return trainer_of("SFT", device, folder, columns, extra=lora, **options)


# Alone, the first of two replicas would take several buckets.
PAIRS = zip(sentences(4, 5, 40), sentences(4, 48, 63), strict=True)
UNEVEN = {"bf16": False, "texts": [it for pair in PAIRS for it in pair]}


def test_sft_with_lora_stops_compiling(tmp_path):
    counts = compare(lambda device: sft(device, tmp_path, bf16=False))
    assert sum(counts) <= 16
    assert not any(counts[2:])


def test_sft_stops_compiling_under_autocast_and_accumulation(tmp_path):
    counts = train(sft("xla", tmp_path, gradient_accumulation_steps=2))
    assert not any(counts[2:])


def test_sft_predicts_in_the_cpus_shapes(tmp_path):
    def predict(device):
        trainer = sft(
            device, tmp_path, sentences(6, 33, 46), bf16=False, per_device_eval_batch_size=2
        )
        return trainer.predict(trainer.train_dataset)[:2]

    torch.testing.assert_close(predict("xla"), predict("cpu"), rtol=1e-4, atol=1e-4)


def test_sft_under_automatic_sharding_matches_the_cpu(tmp_path):
    script = "import sys; from libraries.test_trl import sharded_sft; sharded_sft(sys.argv[1])"
    run = run_script("-c", script, tmp_path, CPU_NUM_DEVICES=4)
    assert run.returncode == 0, run.stderr


def sharded_sft(folder):
    xr.use_spmd(auto=True)
    made = {}

    def make(device):
        texts, options = sentences(32, 64, 79), {"bf16": False, "per_device_train_batch_size": 4}
        return made.setdefault(device, sft(device, Path(folder), texts, **options))

    assert not any(compare(make)[2:])
    weights = [it for it in made["xla"].model.parameters() if it.dim() == 2]
    assert {len(it.holders) for it in podling.sharding_report(weights).tensors} == {4}


def test_dpo_stops_compiling(tmp_path):
    pairs = {"prompt": [it + " " for it in sentences(16, 20, 24)]}
    pairs |= {"chosen": sentences(16, 44, 55, 1), "rejected": sentences(16, 30, 55, 2)}
    options = {"bf16": False, "per_device_train_batch_size": 2}
    counts = compare(lambda device: trainer_of("DPO", device, tmp_path, pairs, **options))
    assert sum(counts) <= 16
    assert not any(counts[2:])


def grpo(device, folder, model=None, **options):
    def reward(completions, **_):
        return [float(len(it)) for it in completions]

    prompts, extra = {"prompt": sentences(12, 13, 16)}, {"reward_funcs": reward}
    return trainer_of("GRPO", device, folder, prompts, model, extra, **options)


def fixed_draws(first_row=0):
    """A `torch.multinomial` with the same noise for a row on any device and replica."""
    noise = torch.rand(8, 64, generator=torch.Generator().manual_seed(0)) ** 0.3

    def draw(weights, num_samples):
        return (weights * noise[first_row:][: len(weights)].to(weights)).argmax(1, keepdim=True)

    return draw


SHORT = {"bf16": False, "max_completion_length": 20, "num_generations": 4, "max_steps": 4}


def test_grpo_matches_the_cpu_with_a_reference_and_absolute_positions(tmp_path, monkeypatch):
    from transformers import GPT2Config, GPT2LMHeadModel

    def make(device):
        torch.manual_seed(0)
        dropouts = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
        model = GPT2LMHeadModel(GPT2Config(**tiny_text.SIZES, **dropouts, eos_token_id=1))
        return grpo(device, tmp_path, model, **SHORT, beta=0.1, num_iterations=2, optim="sgd")

    monkeypatch.setattr(torch, "multinomial", fixed_draws())
    assert not any(compare(make)[2:])


def test_grpo_stops_compiling(tmp_path):
    trainer = grpo("xla", tmp_path, max_completion_length=32, max_steps=6)
    with no_fallback():
        counts = train(trainer)
    assert not any(counts[3:])
    assert all(entry["grad_norm"] > 0 for entry in logs(trainer)[:-1])


def on_replica(rank, folder):
    folder = Path(folder) / str(rank)
    torch.multinomial = fixed_draws(4 * rank)
    trainers = {"sft": lambda: sft("xla", folder, **UNEVEN, per_device_train_batch_size=1)}
    trainers["grpo"] = lambda: grpo("xla", folder, **SHORT, per_device_train_batch_size=4)
    for name, make in trainers.items():
        with no_fallback():
            counts = train(trainer := make())
        prompts = len(trainer._logs["prompt"]) if name == "grpo" else None
        (folder / f"{name}.json").write_text(json.dumps([counts, logs(trainer), prompts]))


def test_two_replicas_take_one_bucket_and_match_the_cpu(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(
        f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\n"
        "import test_trl, torch_xla\nif __name__ == '__main__':\n"
        f"    torch_xla.launch(test_trl.on_replica, ({str(tmp_path)!r},))\n"
    )
    launcher = "-m", "podling", "run", "--simulate", "1x2", "--", sys.executable
    job = run_script(*launcher, script, timeout=900)
    assert job.returncode == 0, job.stdout + job.stderr
    assert "can hang" not in job.stdout + job.stderr

    monkeypatch.setattr(torch, "multinomial", fixed_draws())
    for name, make in {"sft": partial(sft, **UNEVEN), "grpo": partial(grpo, **SHORT)}.items():
        train(expected := make("cpu", tmp_path))
        for rank in range(2):
            counts, actual, prompts = json.loads((tmp_path / f"{rank}/{name}.json").read_text())
            assert_same_logs(actual[:-1], logs(expected)[:-1])
            assert not any(counts[2:])
            assert name == "sft" or prompts == 8
