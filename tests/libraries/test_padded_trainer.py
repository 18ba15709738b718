"""Transformers' `Trainer` with its usual collators, against its own run on the CPU."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from support import tiny_text
from support.jobs import environment
from support.parity import compiles, no_fallback, run_python
from support.tiny_text import arguments, assert_same_logs, bert, llama, logs, sentences, train

pytestmark = pytest.mark.long


def job(name):
    """A model, a collator, and what labels a sample from its ids."""
    import transformers as hf

    tokenizer = tiny_text.tokenizer()
    if name == "sequences":
        model = bert("BertForSequenceClassification")
        return model, hf.DataCollatorWithPadding(tokenizer), lambda ids: {"label": ids[0] % 2}
    if name == "tokens":
        model = bert("BertForTokenClassification")
        collator = hf.DataCollatorForTokenClassification(tokenizer)
        return model, collator, lambda ids: {"labels": [it % 2 for it in ids]}
    if name == "causal":
        return llama(), hf.DataCollatorForLanguageModeling(tokenizer, mlm=False), lambda _: {}
    if name == "masked":
        collator = hf.DataCollatorForLanguageModeling(tokenizer, seed=1)
        return bert("BertForMaskedLM"), collator, lambda _: {}
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=64, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    model = hf.T5ForConditionalGeneration(config)
    return model, hf.DataCollatorForSeq2Seq(tokenizer, model), lambda ids: {"labels": ids[::2]}


def samples(count, label, seed=0):
    tokens = map(tiny_text.tokenizer(), sentences(count, 65, 80, seed))
    return [dict(it) | label(it["input_ids"]) for it in tokens]


def trainer_of(name, device, folder, model=None, kind=None, extra=None, **options):
    from transformers import Trainer, TrainingArguments

    own, collator, label = job(name)
    sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2}
    options = sizes | {"num_train_epochs": 1, "learning_rate": 1e-3} | options
    settings = TrainingArguments(**arguments(device, folder, **options))
    trainer = (kind or Trainer)(model or own, settings, collator, samples(16, label), **extra or {})
    # On xla, Accelerate would shuffle with another generator.
    trainer._get_train_sampler = torch.utils.data.SequentialSampler
    return trainer, label


@pytest.mark.parametrize("name", ["sequences", "tokens", "causal", "masked", "seq2seq"])
def test_training_and_prediction_stop_compiling(name, tmp_path):
    def run(device):
        trainer, label = trainer_of(
            name, device, tmp_path, include_num_input_tokens_seen="non_padding"
        )
        counts = train(trainer)
        trainer.predict(samples(8, label, seed=1))
        before = compiles()
        predicted = trainer.predict(samples(12, label, seed=2))
        trainer.evaluate(samples(12, label, seed=3))
        return logs(trainer), predicted, counts, compiles() - before

    expected_logs, expected, _, _ = run("cpu")
    with no_fallback():
        actual_logs, actual, counts, in_evaluation = run("xla")
    assert_same_logs(actual_logs, expected_logs)
    torch.testing.assert_close(actual.predictions, expected.predictions, rtol=1e-3, atol=1e-3)
    np.testing.assert_array_equal(actual.label_ids, expected.label_ids)
    assert not any(counts[3:])
    assert in_evaluation <= 1  # `evaluate` keeps no logits


def test_the_users_own_loss_sees_no_padding(tmp_path):
    from transformers import Trainer

    class Own(Trainer):
        def compute_loss(self, model, inputs, **options):
            loss, outputs = super().compute_loss(model, inputs, return_outputs=True, **options)
            return loss + outputs.logits.view(-1).square().mean()

    function = {"compute_loss_func": lambda outputs, *_, **__: outputs.logits.view(-1).exp().mean()}
    for options in ({"kind": Own}, {"extra": function}):
        found = []
        for device in ("cpu", "xla"):
            trainer, _ = trainer_of("tokens", device, tmp_path, max_steps=2, **options)
            train(trainer)
            found.append(logs(trainer))
        assert_same_logs(found[1], found[0])


def test_a_resumed_run_draws_the_same_dropout(tmp_path):
    def run(**options):
        model = bert("BertForTokenClassification", hidden_dropout_prob=0.5)
        saving = {"save_strategy": "steps", "save_steps": 3, "max_steps": 4}
        trainer, _ = trainer_of("tokens", "xla", tmp_path, model, **saving)
        train(trainer, **options)
        return trainer.state.log_history[3]["loss"]

    assert run() == run(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))


def test_fsdp_stops_compiling(tmp_path):
    code = f"""
        import json, sys
        sys.path.append({str(Path(__file__).parent)!r})
        import test_padded_trainer as here, torch_xla.runtime as xr
        xr.use_spmd()
        config = {{"xla": True, "xla_fsdp_v2": True}}
        options = {{"fsdp": True, "fsdp_config": config, "max_steps": 4}}
        trainer, _ = here.trainer_of("causal", "xla", {str(tmp_path)!r}, **options)
        print(json.dumps([here.train(trainer), here.logs(trainer)]))
    """
    job = run_python(code, environment(CPU_NUM_DEVICES=2), timeout=600)
    assert job.returncode == 0, job.stderr
    counts, actual = json.loads(job.stdout.splitlines()[-1])
    train(expected := trainer_of("causal", "cpu", tmp_path, max_steps=4)[0])
    assert_same_logs(actual, logs(expected))
    assert counts[-1] == 0
