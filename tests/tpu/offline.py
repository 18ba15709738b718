"""Compiles the examples' training steps with the real TPU compiler, for chips that need not exist.

Each example runs for a few steps on the CPU, where its programs are kept. libtpu then compiles
the step in a network namespace that has no route out. The models have their real widths; those that
repeat one block have two.
"""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import environment, run_script

EXAMPLES = Path(__file__).parents[2] / "examples"
TOPOLOGIES = ["v5e:2x2", "v6e:2x2"]
DEVICES = 4

RUNS = {
    "resnet_cifar": "--data={images} --epochs=2 --batch-size=8",
    "stacked_xlmr": "--model={encoder} --train-size=32 --held-out-size=16 --output={folder}/out.pt",
    "mnist": "--data={images} --epochs=2",
    "resnet_imagenet": "--fake_data --sharding=batch --batch_size=2 --num_epochs=1 --num_steps=2"
    " --num_workers=0",
    "vit_spmd": "--sharding=tensor --depth=2 --steps=2 --batch-size=4",
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    import numpy as np
    import transformers
    from PIL import Image

    folder = tmp_path_factory.mktemp("inputs")
    random = np.random.default_rng(0)
    for i in range(20):
        (folder / "images" / str(i % 2)).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / "images" / str(i % 2) / f"{i}.png")
    name = "FacebookAI/xlm-roberta-base"
    config = transformers.AutoConfig.from_pretrained(name, num_hidden_layers=2)
    transformers.AutoModel.from_config(config).save_pretrained(folder / "encoder")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / "encoder")
    return {"folder": folder, "images": folder / "images", "encoder": folder / "encoder"}


@pytest.mark.parametrize("example", RUNS)
def test_compiles(example, inputs, tmp_path):
    kept = tmp_path / "programs.json"
    flags = [flag.format(**inputs) for flag in RUNS[example].split()]
    variables = {"CPU_NUM_DEVICES": DEVICES, "PODLING_DEVICES_PER_PROCESS": DEVICES}
    variables["PODLING_ONLY_XLA"] = 1
    run = run_script(__file__, "record", kept, example, *flags, timeout=1800, **variables)
    assert run.returncode == 0, run.stderr
    modules = json.loads(kept.read_text())
    assert any("tf.aliasing_output" in module for module in modules), "no training step"
    assert not any(re.search(r"[x<]f64>", module) for module in modules)

    isolated = ["unshare", "--map-root-user", "--net", sys.executable, __file__, "compile", kept]
    variables = environment(
        TPU_SKIP_MDS_QUERY=1,
        ALLOW_MULTIPLE_LIBTPU_LOAD=1,
        TPU_LOG_DIR=tmp_path,
        TPU_WORKER_HOSTNAMES="localhost",
    )
    run = subprocess.run(isolated, env=variables, capture_output=True, text=True)
    assert run.stdout.split() == TOPOLOGIES, run.stderr


def record(kept, example, *flags):
    import torch_xla
    from podling import _engine
    from podling.distributed import spawn
    from podling.job import network

    # Replicas run as threads of this process, where their programs can be seen.
    def launch(fn, args):
        listener = socket.create_server(("127.0.0.1", 0))
        os.environ["PODLING_STORE"] = f"127.0.0.1:{listener.getsockname()[1]}"
        _store = network.serve(listener)
        spawn._run_replicas(fn, args)

    torch_xla.launch = launch
    _engine.start_keeping_modules()
    runpy.run_path(str(EXAMPLES / example / "train.py"))["main"](flags)
    Path(kept).write_text(json.dumps(list(dict.fromkeys(_engine.stop_keeping_modules()))))


def compile_all(kept):
    from podling import _engine
    from podling.runtime import plugins

    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    assert not routes, "libtpu is loaded only where it can reach no network"
    library = plugins._PLUGINS["TPU"].find()
    # The first step creates the optimizer's state; the steady one updates the most in place.
    modules = json.loads(Path(kept).read_text())
    step = max(modules, key=lambda module: module.count("tf.aliasing_output"))
    partitioned = "sdy.mesh" in step
    devices = range(DEVICES if partitioned or "replica_groups" in step else 1)
    tupled = re.search(r"@main\(.*", step)[0].count("%") > _engine.MOST_TPU_PARAMETERS
    options = _engine.CompileOptions(devices, partitioned, tupled)
    for topology in TOPOLOGIES:
        _engine.OfflineCompiler(library, topology, {}).compile(step, options.serialize())
        print(topology)


if __name__ == "__main__":
    {"record": record, "compile": compile_all}[sys.argv[1]](*sys.argv[2:])
