"""The Transformers Trainer, unmodified, against its own run on the CPU."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.forking import interpreter

pytestmark = pytest.mark.long

# 160 training samples. Among replicas, Accelerate would fill a short batch with repeats.
TEXT = "".join(f"{n % 7} sheep and {n % 5} goats went up the hill. " for n in range(300))[
    : 256 * 32
]
STEPS, SAVED_AT = 40, 25


@pytest.fixture(scope="module")
def argv(tmp_path_factory):
    text = tmp_path_factory.mktemp("data") / "text.txt"
    text.write_text(TEXT)
    return f"--text {text} --layers 1 --steps {STEPS} --save-every {SAVED_AT}".split()


def losses(run):
    """The mean of each ten steps, and then the held-out loss."""
    log = json.loads((run.folder / "llama/trainer_state.json").read_text())["log_history"]
    found = [entry[key] for entry in log for key in ("loss", "eval_loss") if key in entry]
    assert len(found) == STEPS // 10 + 1
    return found


@pytest.fixture(scope="module")
def on_cpu(argv):
    """The losses of Transformers when it knows nothing of xla, for each way to train."""
    changes = {
        "float32": "",
        "autocast": "example.TrainingArguments = lambda *a, **k: transformers.TrainingArguments("
        "*a, **k | {'bf16': True, 'use_cpu': True})",
    }
    found = {}
    with interpreter("transformers_trainer as example, transformers", USE_TORCH_XLA=0) as python:
        for name, change in changes.items():
            run = python(f"{change}\nexample.train(0, example.parse_arguments({argv}))")
            assert run.steps()[0][0] == {"device": "cpu"}
            found[name] = losses(run)
            assert found[name][-1] < found[name][0] / 2
    return found


@pytest.fixture
def expected(on_cpu):
    return on_cpu["float32"]


@pytest.fixture(scope="module")
def python():
    with interpreter("transformers_trainer as example, transformers") as run:
        yield run


def held_out_loss_of_saved(python, run):
    """By from_pretrained and PyTorch's own kernels."""
    check = python(f"""
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            {str(run.folder / "llama")!r}, output_loading_info=True
        )
        assert not any(report.values()), report
        ids = torch.stack([it["input_ids"] for it in example.samples({TEXT.encode()})[:96]])
        print("\\n", model(ids, labels=ids).loss.item())
    """)
    return float(check.output.split()[-1])


@pytest.mark.parametrize(
    ("devices", "options", "processes"),
    [(1, [], 1), (2, ["--batch-size", "8"], 2), (2, ["--fsdp"], 1)],
    ids=["one", "two", "fsdp"],
)
def test_train_evaluate_save_and_resume(python, argv, expected, devices, options, processes):
    run = python(f"example.main({argv + options})", CPU_NUM_DEVICES=devices)
    assert losses(run) == pytest.approx(expected, abs=1e-3)
    run.assert_steady(processes, last=STEPS - SAVED_AT)
    assert held_out_loss_of_saved(python, run) == pytest.approx(expected[-1], abs=1e-3)
    assert "lm_head.weight" not in load_file(run.folder / "llama/model.safetensors")  # it is tied

    checkpoint = run.folder / f"llama/checkpoint-{SAVED_AT}"
    optimizer = torch.load(checkpoint / "optimizer.pt")
    assert optimizer["param_groups"][0]["fused"]
    resume = ["--resume", str(checkpoint)]
    resumed = python(f"example.main({argv + options + resume})", CPU_NUM_DEVICES=devices)
    assert [len(steps) for steps in resumed.steps()] == [STEPS - SAVED_AT] * processes
    assert losses(resumed)[-2:] == pytest.approx(losses(run)[-2:], abs=1e-4)


@pytest.mark.parametrize("variables", [{}, {"PODLING_SIMULATE": "v5e-1"}], ids=["cpu", "tpu"])
def test_bf16_is_autocast(python, argv, on_cpu, variables):
    code = f"""
        import os
        example.train(0, example.parse_arguments({[*argv, "--bf16"]}))
        assert not {{"XLA_USE_BF16", "XLA_DOWNCAST_BF16"}} & set(os.environ)
    """
    run = python(code, CPU_NUM_DEVICES=1, **variables)
    run.assert_steady(1, last=STEPS - SAVED_AT)
    # bfloat16 keeps 8 bits, and the two devices round at other points.
    assert losses(run) == pytest.approx(on_cpu["autocast"], rel=0.05)
    assert losses(run) != pytest.approx(on_cpu["float32"], abs=1e-4)
    weight = load_file(run.folder / "llama/model.safetensors")["model.embed_tokens.weight"]
    assert not torch.equal(weight, weight.bfloat16().float())


def test_bf16_is_autocast_under_fsdp_and_in_evaluation(python, argv):
    code = f"""
        import torch
        seen = set()

        def note(layer, _, output):
            if isinstance(layer, torch.nn.Linear):
                seen.add((layer.training, layer.weight.dtype, output.dtype))

        torch.nn.modules.module.register_module_forward_hook(note)
        example.main({[*argv, "--fsdp", "--bf16", "--steps", "1"]})
        assert seen == {{(it, torch.float32, torch.bfloat16) for it in (True, False)}}, seen
    """
    python(code, PODLING_SIMULATE="v5e-4")


def test_a_text_that_is_too_short_is_refused(python):
    with pytest.raises(AssertionError, match=r"expected a file of at least 4 kB, got short\.txt"):
        python("example.Path('short.txt').write_text('hi'); example.main(['--text', 'short.txt'])")


def test_use_cpu_stays_on_the_cpu(python, argv, expected):
    run = python(f"""
        import functools
        example.TrainingArguments = functools.partial(example.TrainingArguments, use_cpu=True)
        example.train(0, example.parse_arguments({argv}))
        assert not torch.xla.is_initialized()
    """)
    assert losses(run) == pytest.approx(expected, abs=1e-5)


def test_fsdp_splits_a_classifier_and_its_optimizer_and_recomputes(python):
    run = python(
        """
        import torch_xla
        from torch_xla.distributed.spmd import XLAShardedTensor

        torch_xla.runtime.use_spmd()
        config = transformers.BertConfig(
            vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
            intermediate_size=32,
        )
        data = [{"input_ids": torch.tensor([1, 2 + i % 2]), "labels": i % 2} for i in range(16)]
        options = transformers.TrainingArguments(
            "out", learning_rate=1e-2, num_train_epochs=15, save_strategy="no", fsdp=True,
            fsdp_config={"xla": True, "xla_fsdp_v2": True, "xla_fsdp_grad_ckpt": True},
        )
        model = transformers.BertForSequenceClassification(config)
        trainer = transformers.Trainer(model, options, train_dataset=data)
        trainer.train()
        assert trainer.predict(data).predictions.argmax(1).tolist() == [0, 1] * 8

        weight = model.bert.encoder.layer[0].intermediate.dense.weight
        for tensor in (weight, trainer.optimizer.state[weight]["exp_avg"]):
            shards = XLAShardedTensor(tensor).local_shards
            assert [shard.data.shape for shard in shards] == [(16, 16)] * 2
        """,
        CPU_NUM_DEVICES=2,
    )
    run.assert_steady(1, last=20)


def test_padding_dropout_accumulation_and_the_best_model_among_replicas(python):
    run = python(
        """
        import torch_xla

        def train(**resume):
            transformers.set_seed(0)
            config = transformers.BertConfig(
                vocab_size=8, hidden_size=16, num_hidden_layers=1, num_attention_heads=2,
                intermediate_size=32,
            )
            data = [
                {"input_ids": [1, 2 + i % 2, 0], "attention_mask": [1, 1, 0], "labels": i % 2}
                for i in range(32)
            ]
            options = transformers.TrainingArguments(
                "out", learning_rate=1e-2, num_train_epochs=8, per_device_train_batch_size=2,
                gradient_accumulation_steps=2, eval_strategy="epoch", save_strategy="epoch",
                load_best_model_at_end=True,
            )
            trainer = transformers.Trainer(
                transformers.BertForSequenceClassification(config), options,
                train_dataset=data, eval_dataset=data[:19],
                compute_metrics=lambda it: {"right": (it[0].argmax(1) == it[1]).sum().item()},
            )
            trainer.train(**resume)
            return trainer.evaluate()

        def check(_):
            whole, resumed = train(), train(resume_from_checkpoint="out/checkpoint-24")
            assert whole["eval_right"] == 19, whole
            assert resumed["eval_loss"] == whole["eval_loss"], (resumed, whole)

        torch_xla.launch(check, start_method="fork")
        """,
        CPU_NUM_DEVICES=2,
    )
    run.assert_steady(2, last=16, until=32)
