"""What an accelerator's plugin is told, by a stand-in that is as strict."""

import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from podling.runtime import plugins
from support.jobs import run_script

pytestmark = pytest.mark.long

STEP = "import torch, torch_xla; print('sum', torch.ones(3, device='xla').sum().item())"
FORGED = f"""
import torch.distributed as dist
from podling.runtime import plugins
path, options = plugins._find_plugin()
(store := dist.HashStore()).set("topology/1", "0" * 40 + "topology/1")
plugins.choose = lambda: plugins.Choice(path, {{"num_nodes": 2}}, store, "secret")
{STEP}
"""


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    cpu, built = Path(plugins._PLUGINS["CPU"].find()), tmp_path_factory.mktemp("plugin") / "it.so"
    source = Path(__file__).parents[1] / "engine/accelerator_plugin.cc"
    flags = "-std=c++20", "-shared", "-fPIC", f"-I{cpu.parent}/include", f'-DCPU_PLUGIN="{cpu}"'
    subprocess.run(["c++", *flags, source, "-o", built], check=True)
    return {"PJRT_LIBRARY_PATH": built, "PODLING_CACHE_MB": 0}


def test_a_tpu_may_have_programs_in_flight(plugin):
    run = run_script("-c", STEP, PJRT_DEVICE="TPU", **plugin)
    assert run.stdout.split() == ["max_inflight_computations=32", "sum", "3.0"], run.stderr


def test_gpu_processes_meet_and_tune_alone(plugin):
    with socket.create_server(("127.0.0.1", 0)) as free:
        job = {"WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": free.getsockname()[1]}
    job |= {"PJRT_DEVICE": "CUDA", "PJRT_ALLOCATOR_FRACTION": 0.5, "PODLING_JOB_KEY": "secret"}
    with ThreadPoolExecutor() as pool:
        runs = pool.map(lambda rank: run_script("-c", STEP, RANK=rank, **job, **plugin), range(2))
    for rank, run in enumerate(runs):
        told = ["memory_fraction=0.5", f"node_id={rank}", "num_nodes=2"]
        assert run.stdout.split() == [*told, "sum", "3.0"], run.stderr


def test_a_plugin_gets_no_value_that_a_stranger_has_stored(plugin):
    run = run_script("-c", FORGED, PJRT_DEVICE="CUDA", **plugin)
    assert "topology/1 in the job's store is not signed" in run.stderr
    assert "sum" not in run.stdout
