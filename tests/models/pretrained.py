"""Published models give the CPU's results on the device: make test-pretrained

It downloads about 2.3 GB of weights, so the file's name keeps it out of the ordinary test run.
"""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils._pytree import tree_map_only

import torch_xla
from support.parity import compiled_modules, no_fallback

# What the project promises for logits, whose rounding errors add up over many layers.
TOLERANCE = 1e-3
NEW_TOKENS = 5  # each length is a program of its own

XLM_ROBERTA = "FacebookAI/xlm-roberta-base"
VIT = "google/vit-base-patch16-224"
RESNET = "microsoft/resnet-50"
GPT2 = "openai-community/gpt2"
T5 = "google-t5/t5-small"


def encode(name, texts, **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, **options)
    return dict(tokenizer(texts, padding=True, return_tensors="pt"))


def masked_text():
    return encode(XLM_ROBERTA, ["The capital of France is <mask>.", "Guten <mask>!"])


def pictures():
    coarse = torch.rand(2, 3, 14, 14, generator=torch.Generator().manual_seed(0))
    return {"pixel_values": F.interpolate(2 * coarse - 1, size=224, mode="bicubic")}


def prompts():
    texts = ["The quick brown fox jumps over the", "Once upon a"]
    return encode(GPT2, texts, padding_side="left", pad_token="<|endoftext|>")


def requests():
    texts = ["The house by the river is very old.", "We are reading a good book."]
    return encode(T5, [f"translate English to German: {text}" for text in texts])


def translations():
    return {**requests(), "labels": encode(T5, ["Das Haus ist alt.", "Wir lesen."])["input_ids"]}


def on_both_devices(model, inputs, run):
    """`run(model, inputs)` on the device, with no fallback and no float64, and on the CPU."""
    with torch.no_grad():
        expected = run(model, inputs)
        with no_fallback(), compiled_modules() as modules:
            device = torch_xla.device()
            moved = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), inputs)
            actual = run(model.to(device), moved)
            assert actual.is_xla
            actual = actual.cpu()
    assert modules
    assert not [line for module in modules for line in module.splitlines() if "f64>" in line]
    return actual, expected


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        pytest.param(XLM_ROBERTA, transformers.AutoModelForMaskedLM, masked_text, id="xlm-roberta"),
        pytest.param(VIT, transformers.AutoModelForImageClassification, pictures, id="vit"),
        pytest.param(RESNET, transformers.AutoModelForImageClassification, pictures, id="resnet"),
        pytest.param(GPT2, transformers.AutoModelForCausalLM, prompts, id="gpt2"),
        pytest.param(T5, transformers.AutoModelForSeq2SeqLM, translations, id="t5"),
    ],
)
def test_logits(name, kind, inputs):
    actual, expected = on_both_devices(
        kind.from_pretrained(name), inputs(), lambda model, batch: model(**batch).logits
    )
    print(f"{name}: the logits differ by at most {(actual - expected).abs().max():.1e}")
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("name", "kind", "inputs"),
    [
        pytest.param(GPT2, transformers.AutoModelForCausalLM, prompts, id="gpt2"),
        pytest.param(T5, transformers.AutoModelForSeq2SeqLM, requests, id="t5"),
    ],
)
def test_greedy_generation(name, kind, inputs):
    def generate(model, batch):
        return model.generate(**batch, do_sample=False, max_new_tokens=NEW_TOKENS)

    actual, expected = on_both_devices(kind.from_pretrained(name), inputs(), generate)
    assert expected.shape[1] > NEW_TOKENS
    assert actual.tolist() == expected.tolist()
