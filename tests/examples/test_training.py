"""Each example, from files on disk to a trained model, on its default device."""

import itertools

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import resnet_cifar
import stacked_xlmr
from torch_xla.debug import metrics

SUBJECTS = ["film", "plot", "cast", "music", "ending"]
ADVERBS = ["", "very", "quite", "really very"]
VERDICTS = {"good": "praise", "great": "praise", "bad": "blame", "dull": "blame"}
WORDS = ["<s>", "<pad>", "</s>", "<unk>", "very", "quite", "really", *SUBJECTS, *VERDICTS]


@pytest.fixture(autouse=True)
def _fresh_metrics():
    metrics.clear_all()


@pytest.fixture
def stripes(tmp_path):
    """Noisy images whose class is the direction of their stripes."""
    random = np.random.default_rng(0)
    for name, pattern in zip(["across", "down"], np.indices((8, 8)) % 2, strict=True):
        (tmp_path / name).mkdir()
        for i in range(25):
            pixels = 150 * pattern + random.integers(100, size=(8, 8))
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / name / f"{i}.png")
    return tmp_path


@pytest.fixture
def tiny_xlmr(tmp_path):
    folder = tmp_path / "model"
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    config = transformers.XLMRobertaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=32,
        max_position_embeddings=10,
    )
    torch.manual_seed(0)
    transformers.XLMRobertaModel(config).save_pretrained(folder)
    return folder


def test_resnet_learns_the_direction_of_stripes(stripes):
    flags = f"--data={stripes}", "--image-size=8", "--batch-size=8", "--epochs=8", "--lr=0.03"
    result = resnet_cifar.main(flags)
    assert result.accuracy == 1.0
    assert 1 <= result.compiles <= 4  # at most three programs to train and one to evaluate
    assert metrics.executed_fallback_ops() == []


def test_stacked_encoders_learn_verdicts_and_load_on_the_cpu(tmp_path, tiny_xlmr):
    data, output = tmp_path / "reviews.csv", tmp_path / "weights.pt"
    reviews = itertools.product(SUBJECTS, ADVERBS, VERDICTS)
    data.write_text("text,label\n" + "".join(f"{s} {a} {v},{VERDICTS[v]}\n" for s, a, v in reviews))
    paths = f"--model={tiny_xlmr}", f"--data={data}", f"--output={output}"
    result = stacked_xlmr.main(
        [*paths, "--max-length=6", "--epochs=10", "--lr=3e-3", "--head-lr=3e-2"]
    )
    assert (result.accuracy, result.majority_accuracy) == (1.0, 0.5)
    assert metrics.executed_fallback_ops() == []

    saved = torch.load(output, weights_only=True)
    assert {tensor.device.type for tensor in saved["state_dict"].values()} == {"cpu"}
    model = stacked_xlmr.StackedEncoders(str(tiny_xlmr), classes=2).eval()
    for encoder in ("first", "second"):
        name = f"{encoder}.encoder.layer.0.output.dense.weight"
        assert (saved["state_dict"][name] - model.state_dict()[name]).abs().max() > 1e-3
    model.load_state_dict(saved["state_dict"])
    ids = torch.tensor([[WORDS.index("plot"), WORDS.index(word)] for word in ("great", "dull")])
    predictions = model(ids, torch.ones_like(ids)).argmax(1)
    assert [saved["classes"][i] for i in predictions] == ["praise", "blame"]
