"""Transformers' decoder layers as one loop."""

import pytest
import torch
from torch import nn

import torch_xla
from support.parity import compiled_modules, compiles, no_fallback, no_host_read
from torch_xla.experimental.scan_layers import scan_layers

hf = pytest.importorskip("transformers")
pytestmark = pytest.mark.long


class Step(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, hidden, options):
        return self.layer(hidden, **options), options


class Scanned(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.steps = nn.ModuleList(map(Step, layers))

    def forward(self, hidden, **options):
        return scan_layers(self.steps, (hidden, options))[0]


def llama(scans, device="xla", **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **heads, use_cache=False, **settings))
    if scans:
        model.model.layers = nn.ModuleList([Scanned(model.model.layers)])
    return model.to(device)


def batch(length, device="xla"):
    ids = torch.randint(64, (2, length), generator=torch.Generator().manual_seed(0)).to(device)
    mask = (torch.arange(length) < torch.tensor([[length], [length - 5]])).long().to(device)
    return {"input_ids": ids, "labels": ids, "attention_mask": mask}


@pytest.mark.parametrize(("length", "recomputes"), [(16, True), (2048, False)])
def test_the_gradients_of_a_padded_batch(length, recomputes):
    ours, theirs = llama(True), llama(False, "cpu")
    if recomputes:
        ours.gradient_checkpointing_enable({"use_reentrant": False})
    with no_fallback(), no_host_read():
        ours(**batch(length)).loss.backward()
    theirs(**batch(length, "cpu")).loss.backward()
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(a.grad.cpu(), b.grad)


def test_training_under_autocast_is_one_program():
    def train(model):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2), []
        for step in range(6):
            optimizer.zero_grad()
            with torch.autocast("xla", torch.bfloat16):
                loss = model(**batch(16)).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            losses.append(loss.item())
            if step == 2:
                before = compiles()
        assert compiles() == before
        torch_xla.sync()
        return losses

    with compiled_modules() as modules:
        ours = train(llama(True, attention_dropout=0.1))
    assert modules[-1].count("stablehlo.while") == 2
    assert ours[-1] < 0.8 * ours[0]
    assert ours == pytest.approx(train(llama(False, attention_dropout=0.1)), rel=2**-7)
