"""Composer, unmodified, against its own run on the CPU."""

import re

import numpy as np
import pytest
import torch
from PIL import Image

from support.forking import free_port, interpreter

pytestmark = pytest.mark.long

EPOCHS, STEPS_PER_EPOCH = 5, 6
# In float32, ReLU and BatchNorm make any two runs drift apart, even PyTorch's own.
PRELUDE = "torch.set_default_dtype(torch.float64)"


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    """Noisy images whose class is the direction of their stripes."""
    root, random = tmp_path_factory.mktemp("stripes"), np.random.default_rng(0)
    for part, count in (("train", 48), ("val", 16)):
        for name, pattern in zip(["across", "down"], np.indices((8, 8)) % 2, strict=True):
            (root / part / name).mkdir(parents=True)
            for i in range(count):
                pixels = (150 * pattern + random.integers(100, size=(8, 8))).astype(np.uint8)
                Image.fromarray(pixels).save(root / part / name / f"{i}.png")
    return root


@pytest.fixture(scope="module")
def python():
    with interpreter("composer_resnet as example") as run:
        yield run


def logged(run, name):
    return [float(value) for value in re.findall(rf"{name}: ([\d.]+)", run.output)]


def launch_as_composer_does(devices, call):
    return f"""
        import os

        def run(rank):
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), NODE_RANK="0")
            os.environ.update(WORLD_SIZE="{devices}", LOCAL_WORLD_SIZE="{devices}")
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="{free_port()}")
            {call}

        torch.multiprocessing.start_processes(run, nprocs={devices}, start_method="fork")
    """


@pytest.mark.parametrize("devices", [1, 2])
def test_resnet_learns_as_on_the_cpu(python, stripes, devices):
    argv = f"--data {stripes} --epochs {EPOCHS} --batch-size {16 // devices} --lr 0.01".split()
    argv += ["--output", "saved"]
    args = f"example.parse_arguments({[*argv, '--device', 'cpu']})"
    data = f"[example.images(example.Path({str(stripes)!r}), train) for train in (True, False)]"
    call = f"{PRELUDE}; example.train(rank, {data}, {args})"
    expected = python(launch_as_composer_does(devices, call))
    assert [steps[0] for steps in expected.steps()] == [{"device": "cpu"}] * devices

    run = python(f"{PRELUDE}; example.main({argv})", CPU_NUM_DEVICES=devices)
    for name in ("loss/train/total", "metrics/eval/CrossEntropy"):
        assert len(logged(run, name)) >= EPOCHS, run.output
        assert logged(run, name) == pytest.approx(logged(expected, name), abs=1e-3)
    assert logged(run, "metrics/eval/MulticlassAccuracy")[-1] == 1
    run.assert_steady(devices, last=2 * STEPS_PER_EPOCH)

    check = python(f"""
        for folder in {[str(run.folder), str(expected.folder)]}:
            saved = torch.load(f"{{folder}}/saved/latest-rank0.pt", "cpu", weights_only=False)
            torch.save(saved["state"]["model"], folder.rpartition("/")[2])
    """)
    weights, expected_weights = (
        torch.load(check.folder / it.folder.name) for it in (run, expected)
    )
    torch.testing.assert_close(weights, expected_weights, atol=1e-6, rtol=1e-6)


def test_microbatches_in_bfloat16_and_resuming_under_composers_launcher(python):
    prelude = """
        def train(epochs, **options):
            torch.manual_seed(0)
            x = torch.randn(64, 4)
            data = torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())
            model = example.ComposerClassifier(torch.nn.Linear(4, 2), 2).to(example.xm.xla_device())
            sampler, dtypes = example.dist.get_sampler(data), set()
            model.module.register_forward_hook(lambda _, x, y: dtypes.add(y.dtype))
            trainer = example.Trainer(
                model=model, device="tpu", max_duration=f"{epochs}ep", precision="amp_bf16",
                train_dataloader=example.DataLoader(data, 8, sampler=sampler),
                optimizers=torch.optim.SGD(model.parameters(), 0.5, momentum=0.9), schedulers=[],
                device_train_microbatch_size=4, progress_bar=False, **options,
            )
            trainer.fit()
            trainer.close()
            assert dtypes == {torch.bfloat16}
            return model.module.weight.cpu()

        def check():
            whole = train(4, save_folder="saved")
            assert whole[1, 0] - whole[0, 0] > 2 * whole[:, 1:].abs().max()
            assert torch.equal(train(4, load_path="saved/ep2-ba8-rank0.pt"), whole)
            print("checked", flush=True)
    """
    run = python(prelude + launch_as_composer_does(2, "check()"))
    assert run.output.count("checked") == 2
    run.assert_steady(2, last=8, until=16)


def test_mixed_precision_on_a_host_that_also_has_a_gpu(python):
    python("""
        from composer.core import get_precision_context

        x = torch.ones(2, 2, device="xla")
        torch.cuda.is_available = torch.cuda.is_bf16_supported = lambda: True
        for precision, dtype in (("amp_bf16", torch.bfloat16), ("fp32", torch.float32)):
            with get_precision_context(precision):
                assert (x @ x).dtype == dtype
    """)
