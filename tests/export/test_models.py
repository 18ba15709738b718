"""Whole models run from their files in plain JAX, with the CPU's logits."""

import pytest
import torch
import torchvision
import transformers

from support.exports import call, export, run_in_jax
from torch_xla.stablehlo import StableHLOGraphModule

pytestmark = pytest.mark.long

SIZES = {
    "vocab_size": 1000,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def test_resnet_50(tmp_path):
    torch.manual_seed(0)
    model, images = torchvision.models.resnet50(), torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        for _ in range(3):  # statistics that are not the initial ones
            model(torch.randn(2, 3, 64, 64))
        expected = model.eval()(images)
    export(model, torch.zeros_like(images)).save(tmp_path)
    assert (tmp_path / "data/layer4.2.bn3.running_var").is_file()
    torch.testing.assert_close(run_in_jax(tmp_path, images), [expected], rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("BertForMaskedLM", transformers.BertConfig(**SIZES)),
        (
            "LlamaForCausalLM",
            transformers.LlamaConfig(**SIZES, num_key_value_heads=2, use_cache=False),
        ),
    ],
)
def test_transformers(kind, config, tmp_path):
    torch.manual_seed(0)
    model = getattr(transformers, kind)(config).eval()
    ids, mask = torch.randint(1000, (2, 32)), (torch.arange(32) < torch.tensor([[32], [20]])).long()
    examples = {"input_ids": torch.zeros_like(ids), "attention_mask": torch.ones_like(mask)}
    export(model, kwargs=examples).save(tmp_path)
    expected = model(input_ids=ids, attention_mask=mask)
    torch.testing.assert_close(run_in_jax(tmp_path, ids, mask), [expected.logits])
    actual = call(StableHLOGraphModule.load(tmp_path), attention_mask=mask, input_ids=ids)
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual.logits, expected.logits)
