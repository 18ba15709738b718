"""Small models with random weights train on the device as they do on the CPU."""

import dataclasses
from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

import torch_xla
from support.parity import compiled_modules, no_fallback
from torch_xla.debug import metrics

STEPS = 5
BATCH, LENGTH, VOCABULARY, CLASSES = 4, 6, 50, 3
WIDTHS = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def tokens():
    return torch.randint(3, VOCABULARY, (BATCH, LENGTH))


def padding_mask():
    return (torch.arange(LENGTH) < torch.tensor([[6], [3], [5], [1]])).long()


def classes():
    return torch.arange(BATCH) % CLASSES


def images(size):
    return torch.randn(BATCH, 3, size, size)


def text_to_continue():
    text, mask = tokens(), padding_mask()
    return {"input_ids": text, "attention_mask": mask, "labels": text.masked_fill(mask == 0, -100)}


def xlm_roberta():
    config = transformers.XLMRobertaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, num_labels=CLASSES, **WIDTHS, **NO_DROPOUT
    )
    mask = padding_mask()
    text = tokens().masked_fill(mask == 0, config.pad_token_id)
    model = transformers.XLMRobertaForSequenceClassification(config)
    return model, {"input_ids": text, "attention_mask": mask, "labels": classes()}


def xlm_roberta_with_4d_mask():
    model, batch = xlm_roberta()
    return model, {**batch, "attention_mask": batch["attention_mask"].bool()[:, None, None]}


def vit():
    config = transformers.ViTConfig(
        image_size=16, patch_size=4, num_hidden_layers=1, num_labels=CLASSES, **WIDTHS, **NO_DROPOUT
    )
    model = transformers.ViTForImageClassification(config)
    return model, {"pixel_values": images(16), "labels": classes()}


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=CLASSES
    )
    model = transformers.ResNetForImageClassification(config)
    return model, {"pixel_values": images(32), "labels": classes()}


def gpt2():
    config = transformers.GPT2Config(
        vocab_size=VOCABULARY, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.update({"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0})
    return transformers.GPT2LMHeadModel(config), text_to_continue()


def t5():
    config = transformers.T5Config(
        vocab_size=VOCABULARY, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2
    )
    config.update({"dropout_rate": 0.0, "decoder_start_token_id": 0})
    return transformers.T5ForConditionalGeneration(config), text_to_continue()


def llama():
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, num_hidden_layers=1, num_key_value_heads=1, **WIDTHS
    )
    return transformers.LlamaForCausalLM(config), text_to_continue()


class Classifier(nn.Module):
    """Gives a network the interface of the Hugging Face models."""

    def __init__(self, *layers):
        super().__init__()
        self.network = nn.Sequential(*layers)

    def forward(self, inputs, labels):
        return {"loss": F.cross_entropy(self.network(inputs), labels)}


class Recurrent(nn.Module):
    def __init__(self, kind, lengths=None, **options):
        super().__init__()
        self.lengths = lengths
        self.recurrence = kind(8, 8, batch_first=True, **options)

    def forward(self, x):
        if self.lengths is None:
            return self.recurrence(x)[0].mean(1)
        x = nn.utils.rnn.pack_padded_sequence(x, self.lengths, True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(self.recurrence(x)[0], True)[0].mean(1)


def lstm():
    recurrent = Recurrent(nn.LSTM, bidirectional=True)
    model = Classifier(nn.Embedding(VOCABULARY, 8), recurrent, nn.Linear(16, CLASSES))
    return model, {"inputs": tokens(), "labels": classes()}


def gru():
    recurrent = Recurrent(nn.GRU, lengths=[4, 2, 3, 1], num_layers=2)
    model = Classifier(nn.Embedding(VOCABULARY, 8), recurrent, nn.Linear(8, CLASSES))
    return model, {"inputs": tokens(), "labels": classes()}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([self.block(3, 4), self.block(4, 8)])
        self.bottom = self.block(8, 8)
        self.enlarge = nn.ModuleList(
            [nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(8, 4, 2, stride=2)]
        )
        self.up = nn.ModuleList([self.block(16, 8), self.block(8, 4)])

    @staticmethod
    def block(inputs, outputs):
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def forward(self, x):
        skipped = []
        for block in self.down:
            skipped.append(block(x))
            x = F.max_pool2d(skipped[-1], 2)
        x = self.bottom(x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(torch.cat([skipped.pop(), enlarge(x)], dim=1))
        return x


def unet():
    inputs = images(16)
    model = Classifier(UNet(), nn.Conv2d(4, CLASSES, 1))
    return model, {"inputs": inputs, "labels": inputs.argmax(1)}


def mobilenet_v3():
    mobilenet = torchvision.models.mobilenetv3
    blocks = [
        mobilenet.InvertedResidualConfig(8, 3, 16, 8, False, "RE", 1, 1, width_mult=1),
        mobilenet.InvertedResidualConfig(8, 5, 24, 16, True, "HS", 2, 1, width_mult=1),
    ]
    model = Classifier(mobilenet.MobileNetV3(blocks, 16, CLASSES, dropout=0.0))
    return model, {"inputs": images(16), "labels": classes()}


@dataclasses.dataclass
class Case:
    build: Callable
    # With batch norm and ReLU, float32 rounding grows from step to step, on the CPU alone too.
    chaotic: bool = False
    # How often the model's own code may read a tensor in a step. Each read ends a program.
    # Transformers looks whether a 2-D padding mask is all ones; pad_packed_sequence reads an order.
    reads: int = 0


CASES = [
    Case(xlm_roberta, reads=1),
    Case(xlm_roberta_with_4d_mask),
    Case(vit),
    Case(resnet, chaotic=True),
    Case(gpt2, reads=2),
    Case(t5, reads=2),
    Case(llama, reads=2),
    Case(lstm),
    Case(gru, reads=1),
    Case(unet, chaotic=True),
    Case(mobilenet_v3, chaotic=True),
]


@dataclasses.dataclass
class Run:
    losses: torch.Tensor
    first_gradients: dict
    state: dict
    last_step: dict  # how often each of the engine's metrics was sampled


def sample_counts():
    torch_xla.sync(wait=True)
    names = ("CompileTime", "ExecuteTime", "TransferFromDeviceTime")
    return {name: (metrics.metric_data(name) or [0])[0] for name in names}


def train(case, device, dtype):
    torch.manual_seed(0)
    model, batch = case.build()
    model.to(device, dtype).train()
    batch = {k: v.to(device, dtype if v.is_floating_point() else None) for k, v in batch.items()}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    losses, gradients = [], []
    for _ in range(STEPS):
        before = sample_counts()
        optimizer.zero_grad()
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        last_step = {name: count - before[name] for name, count in sample_counts().items()}
        losses.append(loss.detach().cpu())
        gradients.append({name: p.grad.cpu() for name, p in model.named_parameters()})
    state = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    return Run(torch.stack(losses), gradients[0], state, last_step)


def assert_same_training(actual, expected):
    assert expected.losses[-1] < expected.losses[0]
    torch.testing.assert_close(actual.losses, expected.losses)
    torch.testing.assert_close(actual.state, expected.state)


def name_of(case):
    return case.build.__name__


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_trains_in_float32(case):
    expected = train(case, "cpu", torch.float32)
    with no_fallback(), compiled_modules() as modules:
        actual = train(case, "xla", torch.float32)

    torch.testing.assert_close(actual.losses[0], expected.losses[0])
    torch.testing.assert_close(actual.first_gradients, expected.first_gradients)
    if not case.chaotic:
        assert_same_training(actual, expected)
    assert modules
    assert not [line for module in modules for line in module.splitlines() if "f64>" in line]
    reads = actual.last_step["TransferFromDeviceTime"]
    assert reads <= case.reads
    assert 1 <= actual.last_step["ExecuteTime"] <= 1 + reads
    assert actual.last_step["CompileTime"] == 0


@pytest.mark.parametrize("case", [case for case in CASES if case.chaotic], ids=name_of)
def test_trains_in_float64(case):
    expected = train(case, "cpu", torch.float64)
    with no_fallback():
        actual = train(case, "xla", torch.float64)
    assert_same_training(actual, expected)
