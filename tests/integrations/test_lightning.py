"""Lightning and Fabric, unmodified, against their own runs on the CPU."""

import csv
import functools
import re
import sys

import pytest
import torch

from support.forking import interpreter

pytestmark = pytest.mark.long

IMPORTS = "lightning_trainer, fabric_loop, lightning"
SAMPLES_PER_EPOCH = 1536


def on_cpu(devices):
    strategy = "auto" if devices == 1 else "ddp_fork"
    return ["--accelerator", "cpu", "--devices", str(devices), "--strategy", strategy]


def logged(run, name):
    with (run.folder / "lightning_logs/version_0/metrics.csv").open() as file:
        return [float(row[name]) for row in csv.DictReader(file) if row[name]]


def printed(run, name):
    return [float(value) for value in re.findall(rf"{name} ([\d.]+)", run.output)]


def assert_steady(run, devices):
    run.assert_steady(devices, last=2 * SAMPLES_PER_EPOCH // (64 * devices))


@pytest.fixture(scope="module")
def plain():
    with interpreter(IMPORTS) as run:
        yield run


@pytest.fixture(scope="module")
def tpu():
    launcher = [sys.executable, "-m", "podling", "run", "--simulate", "v5e-4", "--"]
    with interpreter(IMPORTS, launcher) as run:
        yield functools.partial(run, CPU_NUM_DEVICES=2)


def test_without_a_tpu_lightning_keeps_to_the_cpu_and_may_fork_afterwards(plain):
    run = plain(f"""
        import sys
        from lightning.fabric.accelerators.xla import _XLA_GREATER_EQUAL_2_5

        assert _XLA_GREATER_EQUAL_2_5, "install packaging/torch_xla"
        lightning_trainer.main(["--accelerator", "auto", "--epochs", "1"])
        lightning_trainer.main({[*on_cpu(2), "--epochs", "1"]})
        assert "torch_xla" in sys.modules and not torch.xla.is_initialized()
    """)
    assert [steps[-1] for steps in run.steps()] == [{"device": "cpu"}] * 3


@pytest.mark.parametrize("devices", [1, 2])
def test_trainer_learns_as_on_the_cpu_and_resumes(plain, tpu, devices):
    expected = logged(plain(f"lightning_trainer.main({on_cpu(devices)})"), "loss")
    run = tpu(f"""
        torch.ones(1, requires_grad=True).sum().backward()  # as an earlier cell might
        model = lightning_trainer.main(["--devices", "{devices}"])
        pixels, labels = lightning_trainer.digits.datasets()[1].tensors
        assert (model.network(pixels).argmax(1) == labels).float().mean() > 0.9
    """)
    assert len(expected) == 4
    assert logged(run, "loss") == pytest.approx(expected, abs=1e-3)
    assert logged(run, "accuracy")[-1] > 0.9
    assert_steady(run, devices)

    (checkpoint,) = run.folder.rglob("*.ckpt")
    argv = ["--devices", str(devices), "--epochs", "5", "--resume", str(checkpoint)]
    (loss,) = logged(tpu(f"lightning_trainer.main({argv})"), "loss")
    assert loss < expected[-1]


def test_replicas_in_threads_as_on_tpu_v3(plain, tpu):
    argv = ["--epochs", "1"]
    expected = logged(plain(f"lightning_trainer.main({on_cpu(2) + argv})"), "loss")
    run = tpu(f"lightning_trainer.main({argv})", PODLING_DEVICES_PER_PROCESS=2)
    assert [len(steps) for steps in run.steps()] == [SAMPLES_PER_EPOCH // 64]
    assert logged(run, "loss") == pytest.approx(expected, abs=1e-3)


def test_trainer_in_bf16(tpu):
    run = tpu("""
        model = lightning_trainer.main(["--devices", "1", "--precision", "bf16-true"])
        assert {p.dtype for p in model.parameters()} == {torch.bfloat16}
    """)
    assert logged(run, "accuracy")[-1] > 0.9
    assert_steady(run, 1)


@pytest.mark.parametrize(
    ("precision", "weights", "products"),
    [
        ("16-true", "float16", "float16"),
        ("bf16-true", "bfloat16", "bfloat16"),
        ("bf16-mixed", "float32", "bfloat16"),
    ],
)
def test_a_precision_does_what_it_says(tpu, precision, weights, products):
    tpu(f"""
        import os
        options, seen = dict(accelerator="tpu", devices=1, precision="{precision}"), []

        def watched(layer):
            layer.register_forward_hook(lambda it, _, y: seen.append((it.weight.dtype, y.dtype)))
            return layer

        fabric = lightning.Fabric(**options)
        fabric.setup(watched(torch.nn.Linear(2, 2)))(torch.ones(2, device=fabric.device))
        assert not [name for name in os.environ if name.startswith("XLA_USE")]

        model = lightning_trainer.Classifier()
        watched(next(it for it in model.modules() if isinstance(it, torch.nn.Linear)))
        loader = torch.utils.data.DataLoader(lightning_trainer.digits.datasets()[0], 64)
        lightning.Trainer(**options, max_steps=1, logger=False).fit(model, loader)
        assert seen == [(torch.{weights}, torch.{products})] * 2, seen
    """)


@pytest.mark.parametrize("devices", [1, 2])
def test_fabric_learns_as_on_the_cpu(plain, tpu, devices):
    expected = plain(f"fabric_loop.main({on_cpu(devices)})")
    run = tpu(f"fabric_loop.main(['--devices', '{devices}'])")
    assert f"epoch 4 on {devices} x xla" in run.output
    assert printed(run, "loss") == pytest.approx(printed(expected, "loss"), abs=1e-3)
    assert printed(run, "accuracy")[-1] > 0.9
    assert_steady(run, devices)
    weights = (torch.load(it.folder / "digits.pt", "cpu")["model"] for it in (run, expected))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_exchanges_among_replicas(tpu):
    run = tpu("""
        def check(fabric):
            rank = fabric.global_rank
            message = {"text": "long " * 100}
            assert fabric.broadcast(message if rank == 1 else None, src=1) == message
            x = torch.tensor([rank + 1.0], device=fabric.device, requires_grad=True)
            assert fabric.broadcast(x.detach().clone()).tolist() == [1]
            gathered = fabric.all_gather(x, sync_grads=True)
            gathered.sum().backward()
            assert (gathered.flatten().tolist(), x.grad.tolist()) == ([1, 2], [2])
            print("checked", flush=True)

        lightning.Fabric(accelerator="tpu").launch(check)
    """)
    assert run.output.count("checked") == 2


def test_monitors(tpu):
    run = tpu("""
        from lightning.fabric.utilities.throughput import get_available_flops
        from lightning.pytorch.callbacks import DeviceStatsMonitor

        trainer = lightning.Trainer(
            accelerator="tpu", devices=1, max_steps=3, log_every_n_steps=1,
            callbacks=[DeviceStatsMonitor()], logger=lightning_trainer.CSVLogger("."),
        )
        loader = torch.utils.data.DataLoader(lightning_trainer.digits.datasets()[0], 64)
        trainer.fit(lightning_trainer.Classifier(), loader)
        assert get_available_flops(trainer.strategy.root_device, torch.bfloat16) == 197e12
    """)
    (log,) = run.folder.rglob("metrics.csv")
    assert "avg. peak memory" in log.read_text()
