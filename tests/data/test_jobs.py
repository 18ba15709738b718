"""Datasets in jobs of several processes, where each rank must find its own part."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from podling.data import ShardedDataset
from support.jobs import Job, environment, run_script
from support.shards import pack_numbers, picture, write_files
from torch_xla.distributed.parallel_loader import MpDeviceLoader

pytestmark = pytest.mark.long

SAMPLE = Path(__file__).parent / "pack-v1"
TRAINING_SHADES = [0, 1, 2, 4, 5, 7]

processes = Job(__file__, "fork", 2)
threads = Job(__file__, "threads", 2)
hosts = Job(__file__, "hosts", 4)

made_before_launch = ShardedDataset(SAMPLE, batch_size=2, remainder="mask")


def replicas_share_the_samples():
    data = made_before_launch
    for workers, tracked in [(2, False), (0, True), (2, True)]:
        loader = MpDeviceLoader(DataLoader(data, 2, num_workers=workers), "xla")
        shades, steps = [], 0
        for images, _, real in data.track(loader) if tracked else loader:
            shades += xm.all_gather(torch.where(real, images[:, 0, 0, 0].long(), -1)).tolist()
            steps += 1
        assert (steps, sorted(shades)) == (2, [-1, -1, *TRAINING_SHADES])
    assert data.epoch == 3


@processes
def test_replicas_in_processes_share_the_samples():
    replicas_share_the_samples()


@threads
def test_replicas_in_threads_share_the_samples():
    replicas_share_the_samples()


@hosts
def test_each_host_loads_its_part_of_a_batch():
    spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None, None, None), minibatch=True)
    data, shades = made_before_launch, []
    loader = MpDeviceLoader(DataLoader(data, 2, num_workers=1), "xla", input_sharding=spec)
    for images, _, real in data.track(loader):
        assert images.shape == (4, 3, 6, 8)
        shades += torch.where(real, images[:, 0, 0, 0].long(), -1).tolist()
    assert sorted(shades) == [-1, -1, *TRAINING_SHADES]


PLAIN = """
import itertools, os, sys
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.multiprocessing import start_processes
from torch.utils.data import DataLoader
from podling import _engine
from podling.data import ShardedDataset

url, folder = sys.argv[1:]

def first(rank, data):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for values, _ in itertools.islice(data.track(DataLoader(data, 3, num_workers=2)), 2):
        os.write(1, b"%d %d %d\\n" % tuple(values.tolist()))
    dcp.save({"data": data}, checkpoint_id=f"{folder}/checkpoint")
    assert not _engine.started()
    dist.destroy_process_group()

if __name__ == "__main__":
    data = ShardedDataset(url, batch_size=3)
    start_processes(first, (data,), 2, start_method="fork")
    dcp.load({"data": data}, checkpoint_id=f"{folder}/checkpoint")
    loader = DataLoader(data, 3, num_workers=1, multiprocessing_context="spawn")
    for values, _ in data.track(loader):
        print(*values.tolist())
"""


def test_plain_torch_distributed_saves_a_position_that_one_process_finishes(bucket, tmp_path):
    url = pack_numbers(tmp_path / "source", f"{bucket.url}/pack", 30, per_shard=4)
    (tmp_path / "plain.py").write_text(PLAIN)
    result = run_script(tmp_path / "plain.py", url, tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert result.returncode == 0, result.stderr
    assert sorted(map(int, result.stdout.split())) == list(range(30))


def test_a_pack_that_was_killed_goes_on(bucket, tmp_path):
    source = write_files(tmp_path / "source", {f"{i % 2}/{i}.png": picture(i) for i in range(16)})
    arguments = ["-m", "podling", "pack", source, f"{bucket.url}/pack", "--shard-size", "4kB"]
    stall = bucket.fail("stall", method="POST", match=r"000005\.tar\.json")
    with subprocess.Popen([sys.executable, *arguments], env=environment()) as packing:
        while not stall.hits and packing.poll() is None:
            time.sleep(0.05)
        os.kill(packing.pid, signal.SIGKILL)
    result = run_script(*arguments)
    assert result.returncode == 0, result.stderr
    assert "of 8 shards are there already" in result.stderr
    shades = [int(image[0, 0, 0]) for image, _ in ShardedDataset(f"{bucket.url}/pack")]
    assert sorted(shades) == list(range(16))


def test_the_benchmark_keeps_its_bound_at_a_small_size():
    script = Path(__file__).parents[2] / "benchmarks" / "streaming.py"
    result = run_script(script, "--size", "200MB", "--images", 20, "--rounds", 1)
    assert "The cache stays within 20 MB: holds" in result.stdout, result.stderr
    assert result.stdout.count("webdataset") == 9, result.stderr
