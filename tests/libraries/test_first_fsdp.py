"""Transformers' and Fabric's FSDP among replicas, against their own runs on the CPU."""

import json
import sys

import pytest
import torch
from safetensors.torch import load_file

from support.forking import interpreter

pytestmark = pytest.mark.long

TRAINER = """
import json

def make(**options):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=11, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, tie_word_embeddings=True, initializer_range=0.3,
    )
    data = [{"input_ids": it, "labels": it} for it in torch.randint(11, (8, 6))]
    options = transformers.TrainingArguments(
        "out", learning_rate=1e-2, weight_decay=0.1, max_grad_norm=0.5, max_steps=10,
        logging_steps=1, eval_strategy="steps", eval_steps=5, save_steps=5,
        load_best_model_at_end=True, greater_is_better=True, metric_for_best_model="loss",
        **options,
    )
    model = transformers.LlamaForCausalLM(config)
    return transformers.Trainer(model, options, train_dataset=data, eval_dataset=data)

def train(_, **options):
    (trainer := make(**options)).train()
    trainer.save_model("best")
    trainer.save_state()
    (resumed := make(**options)).train("out/checkpoint-5")
    if resumed.args.should_save:
        resumed.state.save_to_json("resumed.json")
"""


def figures(path):
    log = json.loads(path.read_text())["log_history"]
    return [it[key] for it in log for key in ("loss", "grad_norm", "eval_loss") if key in it]


def test_trainer_trains_saves_resumes_and_loads_the_best():
    with interpreter("transformers, transformers.trainer, transformers.models.llama") as python:
        plain = python(TRAINER + "train(0, use_cpu=True)")
        code = """
import functools, torch_xla
config = {"xla": True, "xla_fsdp_grad_ckpt": True}
options = {"fsdp": True, "fsdp_config": config, "per_device_train_batch_size": 4}
torch_xla.launch(functools.partial(train, **options), start_method="fork")
"""
        run = python(TRAINER + code, CPU_NUM_DEVICES=2)
        expected = figures(plain.folder / "out/trainer_state.json")
        assert len(expected) == 22
        for name in ("out/trainer_state.json", "resumed.json"):
            assert figures(run.folder / name) == pytest.approx(expected, abs=1e-4)
        run.assert_steady(2, last=4, until=10)
        for folder in ("best", "out/checkpoint-10"):
            weights = [load_file(it.folder / folder / "model.safetensors") for it in (run, plain)]
            torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
        shards = torch.load(run.folder / "best/rank1-of-2-pytorch_model.bin")["model"]
        assert {it.shape for it in shards.values()} == {(128,)}


FABRIC = """
from lightning.fabric.strategies import XLAFSDPStrategy
from torch import nn

def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))

def prepare(fabric):
    model = fabric.setup_module(network())
    optimizer = fabric.setup_optimizers(torch.optim.AdamW(model.parameters(), 0.02))
    return {"model": model, "optimizer": optimizer}

def train(fabric, model, optimizer):
    for x in torch.randn(5, 4, 5, generator=torch.Generator().manual_seed(0)):
        x = fabric.to_device(x.chunk(fabric.world_size)[fabric.global_rank].clone())
        fabric.backward(model(x).square().mean())
        fabric.clip_gradients(model, optimizer, max_norm=0.1)
        optimizer.step()
        optimizer.zero_grad()

def run(fabric):
    train(fabric, **(state := prepare(fabric)))
    fabric.save("half" + "-" * fabric.global_rank, state)  # the first rank's path counts
    fabric.load("half", state := prepare(fabric))
    train(fabric, **state)
    fabric.strategy._state_dict_type = "full"
    fabric.save("whole.ckpt", state)
    fabric.load("whole.ckpt", {"model": network()})

fabric = lightning.Fabric(accelerator="cpu")
plain = prepare(fabric)
for _ in range(2):
    train(fabric, **plain)
kinds = {nn.Linear}
strategy = XLAFSDPStrategy(auto_wrap_policy=kinds, activation_checkpointing_policy=kinds)
lightning.Fabric(accelerator="tpu", strategy=strategy).launch(run)
found = torch.load("whole.ckpt")["model"]
torch.testing.assert_close(found, plain["model"].state_dict(), atol=1e-4, rtol=0)
"""


def test_fabric_trains_resumes_from_shards_and_saves_a_whole_model():
    launcher = [sys.executable, "-m", "podling", "run", "--simulate", "v5e-4", "--"]
    with interpreter("lightning", launcher) as python:
        steps = [it for it in python(FABRIC, CPU_NUM_DEVICES=2).steps() if "compiles" in it[-1]]
    assert [(it[-1]["compiles"], it[-1]["fallbacks"]) for it in steps] == [
        (it[-3]["compiles"], []) for it in steps
    ]
    assert len(steps) == 2
