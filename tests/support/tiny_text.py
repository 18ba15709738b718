"""A tokenizer, sentences and models for the tests of Hugging Face's libraries, with no download."""

import random

import pytest
import torch

from support.parity import compiles

WORDS = [f"w{n}" for n in range(60)]
SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "initializer_range": 0.2,
}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    special = {"pad_token": "<p>", "eos_token": "<e>", "unk_token": "<u>", "mask_token": "<m>"}
    vocabulary = {word: n for n, word in enumerate([*special.values(), *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<u>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=inner, **special)


def sentences(count, shortest, longest, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=draw.randint(shortest, longest))) for _ in range(count)]


def llama(**options):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES | {"eos_token_id": 1} | options))


def bert(head, **options):
    import transformers

    torch.manual_seed(0)
    no_dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return getattr(transformers, head)(transformers.BertConfig(**SIZES | no_dropout | options))


def arguments(device, folder, **options):
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    return {"output_dir": str(folder), "use_cpu": device == "cpu"} | quiet | options


def train(trainer, **options):
    """The number of compiles in each step."""
    from transformers import TrainerCallback

    totals = [compiles()]

    class Count(TrainerCallback):
        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                totals.append(compiles())

    trainer.add_callback(Count())
    trainer.train(**options)
    assert trainer.model.device.type == ("cpu" if trainer.args.use_cpu else "xla")
    return [after - before for before, after in zip(totals, totals[1:], strict=False)]  # noqa: RUF007


def logs(trainer):
    """Without what measures time."""
    return [
        {name: it for name, it in entry.items() if "time" not in name and "second" not in name}
        for entry in trainer.state.log_history
    ]


def assert_same_logs(actual, expected):
    assert len(actual) == len(expected) > 0
    for found, wanted in zip(actual, expected, strict=True):
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-5), (found, wanted)
