"""Jobs on simulated pods train as one process does, whatever has started them."""

import json
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from support.jobs import environment, run_script

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[2] / "examples"
SMALL_JOB = Path(__file__).with_name("small_job.py")
VIT = "--image-size=8 --patch-size=4 --width=16 --depth=1 --heads=2 --batch-size=8 --lr=1e-2"


@pytest.fixture(scope="module")
def simulate(tmp_path_factory):
    def run(shape, *command, **variables):
        launcher = "-m", "podling", "run", "--simulate", shape, "--timeout=300", "--"
        variables["XDG_STATE_HOME"] = tmp_path_factory.mktemp("state")
        job = run_script(*launcher, sys.executable, *command, timeout=1200, **variables)
        assert job.returncode == 0, job.stdout + job.stderr
        assert "ran on the CPU" not in job.stdout + job.stderr
        return job

    return run


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Noise. The 10 that are held out fill no batch, and 6 steps begin a second pass."""
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for name, brightest in {"dark": 160, "light": 256}.items():
        (folder / name).mkdir()
        for i in range(25):
            pixels = random.integers(brightest, size=(8, 8), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{i}.png")
    return folder


def vit(images, *flags):
    script = EXAMPLES / "vit_spmd/train.py"
    return script, f"--data={images}", "--steps=6", "--log-steps=1", *VIT.split(), *flags


def losses_and_accuracy(printed):
    losses = [float(loss) for loss in re.findall(r"step \d+: loss (\S+),", printed)]
    return losses, re.findall(r"held-out accuracy: (\S+)", printed)


@pytest.fixture(scope="module")
def one_process(images):
    job = run_script(*vit(images), CPU_NUM_DEVICES=1)
    assert job.returncode == 0, job.stderr
    return losses_and_accuracy(job.stdout)


@pytest.mark.parametrize(
    ("shape", "sharding", "shards"),
    [("2x2", "fsdp", "0,1 | 2,3"), ("4x2", "tensor", "0,4 | 1,5 | 2,6 | 3,7")],
)
def test_vit_has_the_losses_of_one_process(simulate, images, one_process, shape, sharding, shards):
    printed = simulate(shape, *vit(images, f"--sharding={sharding}")).stdout
    losses, accuracy = losses_and_accuracy(printed)
    assert len(set(losses)) == 6
    assert losses == pytest.approx(one_process[0], abs=1e-4)
    assert accuracy == one_process[1] != []
    (row,) = [line for line in printed.splitlines() if "query.weight" in line]
    assert row.split("│")[-2].strip() == shards
    assert printed.count("its buffers") == int(shape[0])


def told(printed):
    seen = [json.loads(line) for line in re.findall(r'\{"losses.*', printed)]
    assert [it["fallbacks"] for it in seen] == [[]] * len(seen)
    assert sum(it["master"] for it in seen) == 1
    return sorted(seen, key=lambda it: (it["host"], it.get("ordinal")))


def assert_cpu_losses(losses):
    _, expected = runpy.run_path(str(SMALL_JOB))["train"]("cpu")
    assert losses == pytest.approx(expected, abs=1e-4)


def test_spmd_on_a_v3_32(simulate):
    job = simulate("v3-32", SMALL_JOB, "spmd")
    hosts = told(job.stdout)
    assert [it["devices"] for it in hosts] == [
        [f"TPU:{8 * host + n}" for n in range(8)] for host in range(4)
    ]
    assert sorted(row for it in hosts for row in it["rows"]) == list(range(32))
    for it in hosts:
        assert_cpu_losses(it["losses"])
        assert (it["type"], it["pairs_share_chips"], it["silent"]) == ("TPU", True, [])
        assert sorted(shard for own in it["shards"] for shard in own) == list(range(32))
    assert (job.stdout + job.stderr).count("the CPU plays a TPU v3-32") == 1


def test_replicas_on_a_v3_8(simulate):
    job = simulate("v3-8", SMALL_JOB, "fork", XRT_TPU_CONFIG="localservice;0;localhost:51011")
    replicas = told(job.stdout)
    assert [(it["ordinal"], it["devices"], it["chips"]) for it in replicas] == [
        (n, [f"TPU:{n}"], 4) for n in range(8)
    ]
    assert_cpu_losses(torch.tensor([it["losses"] for it in replicas]).mean(0).tolist())
    for message in ("the CPU plays a TPU v3-8", "XRT_TPU_CONFIG is ignored"):
        assert (job.stdout + job.stderr).count(message) == 1


def without_a_launcher(command, *places):
    """Starts the command once with each set of variables, and returns what they print."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    processes = [
        subprocess.Popen(
            [sys.executable, *map(str, command)],
            env=environment(CPU_NUM_DEVICES=1, PODLING_PORT=port, **place),
            stdout=subprocess.PIPE,
            text=True,
        )
        for place in places
    ]
    try:
        printed = [process.communicate(timeout=1200)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * len(places)
    return printed


def gke(index):
    return {"TPU_WORKER_HOSTNAMES": "127.0.0.1,127.0.0.1", "TPU_WORKER_ID": index}


def test_mnist_under_gke(images):
    command = EXAMPLES / "mnist/train.py", f"--data={images}", "--batch-size=5", "--epochs=1"
    first, second = without_a_launcher(command, gke(0), gke(1))
    assert "epoch 1 on 2 replica(s)" in first
    assert second == ""


def test_resnet_in_spmd_under_gke():
    import torchvision

    from common.sampling import share_of_batches
    from common.streaming import FakeImages
    from resnet_imagenet.train import IMAGENET_SIZE

    flags = "--model=resnet18 --img_dim=32 --batch_size=4 --num_epochs=1 --num_steps=1"
    flags += " --fake_data --num_workers=0 --sharding=batch"
    command = EXAMPLES / "resnet_imagenet/train.py", *flags.split()
    first, second = without_a_launcher(command, gke(0), gke(1))
    assert second == ""
    (batch,) = share_of_batches(IMAGENET_SIZE, 8, 1, range(8))
    x, y = torch.utils.data.default_collate([FakeImages(IMAGENET_SIZE, 32)[i] for i in batch])
    torch.manual_seed(0)
    expected = torch.nn.functional.cross_entropy(torchvision.models.resnet18()(x), y)
    (loss,) = re.findall(r"Loss=(\S+)", first)
    assert float(loss) == pytest.approx(expected.item(), abs=1e-4)


def test_the_tasks_of_an_srun_step_are_replicas():
    step = {"SLURM_STEP_NODELIST": "n1", "SLURM_STEP_NUM_TASKS": 2, "SLURM_NODEID": 0}
    tasks = (step | {"SLURM_LOCALID": task} for task in range(2))
    replicas = told("".join(without_a_launcher((SMALL_JOB, "spawn"), *tasks)))
    assert [it["ordinal"] for it in replicas] == [0, 1]
    assert_cpu_losses(torch.tensor([it["losses"] for it in replicas]).mean(0).tolist())
