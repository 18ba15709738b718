"""Each example, from files on disk to a trained model, on its default device."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import resnet_cifar.train as resnet_cifar
import stacked_xlmr.train as stacked_xlmr
from support.jobs import run_script
from support.tiny_xlmr import WORDS, save_reviews, save_tiny_xlmr
from torch_xla.debug import metrics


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
    save_tiny_xlmr(folder)
    return folder


def test_resnet_learns_the_direction_of_stripes(stripes, capsys):
    flags = f"--data={stripes}", "--image-size=8", "--batch-size=8", "--epochs=8", "--lr=0.03"
    resnet_cifar.main(flags)
    printed = capsys.readouterr().out
    assert "held-out accuracy: 100.0%" in printed
    # At most three programs to train and one to evaluate.
    assert re.search(r"compiles: +[1-4]\n", printed), printed
    assert metrics.executed_fallback_ops() == []


@pytest.fixture
def xlmr_flags(tmp_path, tiny_xlmr):
    data, output = tmp_path / "reviews.csv", tmp_path / "weights.pt"
    save_reviews(data)
    paths = f"--model={tiny_xlmr}", f"--data={data}", f"--output={output}"
    return [*paths, "--max-length=6", "--epochs=10", "--lr=3e-3", "--head-lr=3e-2"]


def test_stacked_encoders_learn_verdicts_and_load_on_the_cpu(
    tmp_path, tiny_xlmr, xlmr_flags, capsys
):
    stacked_xlmr.main(xlmr_flags)
    assert "held-out accuracy: 100.0%\nmajority class:    50.0%\n" in capsys.readouterr().out
    assert metrics.executed_fallback_ops() == []

    saved = torch.load(tmp_path / "weights.pt", weights_only=True)
    assert {tensor.device.type for tensor in saved["state_dict"].values()} == {"cpu"}
    model = stacked_xlmr.StackedEncoders(str(tiny_xlmr), classes=2).eval()
    for encoder in ("first", "second"):
        name = f"{encoder}.encoder.layer.0.output.dense.weight"
        assert (saved["state_dict"][name] - model.state_dict()[name]).abs().max() > 1e-3
    model.load_state_dict(saved["state_dict"])
    ids = torch.tensor([[WORDS.index("plot"), WORDS.index(word)] for word in ("great", "dull")])
    predictions = model(ids, torch.ones_like(ids)).argmax(1)
    assert [saved["classes"][i] for i in predictions] == ["praise", "blame"]


def on_two_devices(example, *flags):
    script = Path(resnet_cifar.__file__).parents[1] / example / "train.py"
    run = run_script(script, *flags, CPU_NUM_DEVICES=2)
    assert run.returncode == 0, run.stderr
    assert "ran on the CPU" not in run.stderr
    return run.stdout


def test_stacked_encoders_on_all_devices(xlmr_flags):
    printed = on_two_devices("stacked_xlmr", "--all-devices", *xlmr_flags)
    assert "split over 2 devices" in printed
    assert "held-out accuracy: 100.0%" in printed


def test_mnist_on_replicas(stripes):
    printed = on_two_devices("mnist", f"--data={stripes}", "--batch-size=5", "--epochs=4")
    assert re.search(r"epoch 4 on 2 replica.* held-out accuracy 100.0%", printed), printed


@pytest.mark.parametrize(("flags", "logs"), [(["--sharding=batch"], 1), ([], 2)])
def test_resnet_imagenet_logs_each_replica(flags, logs):
    sizes = "--model=resnet18 --img_dim=32 --batch_size=2 --num_epochs=1 --num_steps=1"
    printed = on_two_devices(
        "resnet_imagenet", "--fake_data", "--num_workers=0", *sizes.split(), *flags
    )
    found = re.findall(r"Device=xla:0/(\d) Epoch=1 Step=1 Loss=(\S+) Rate=", printed)
    assert sorted(int(ordinal) for ordinal, _ in found) == list(range(logs))
    assert all(5 < float(loss) < 10 for _, loss in found)  # ln(1000) is 6.9


def test_vit_learns_stripes_and_reports_its_shards(stripes):
    sizes = "--image-size=8 --patch-size=4 --width=16 --depth=1 --heads=2 --batch-size=10"
    flags = f"--data={stripes}", "--sharding=tensor", "--steps=30", "--lr=1e-2"
    printed = on_two_devices("vit_spmd", *sizes.split(), *flags)
    assert re.search(r"query\.weight .* \('model', None\) .* \[8, 16\]", printed), printed
    assert "held-out accuracy: 100.0%" in printed
