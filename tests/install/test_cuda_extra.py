"""The extra `cuda` is all that XLA's GPU compiler needs, with the system's toolkit hidden."""

import json
import os
import shlex
import shutil
from pathlib import Path

import pytest

from support.environments import Environment
from support.isolation import needs_isolation

pytestmark = [pytest.mark.long, needs_isolation]

# A sine needs libdevice, and any kernel ptxas.
TRAIN = """
import torch, torch_xla
weight = torch.randn(64, 64, device="xla", requires_grad=True)
optimizer = torch.optim.SGD([weight], lr=0.1)
for _ in range(5):
    optimizer.zero_grad()
    (weight @ weight).sin().sum().backward()
    optimizer.step()
    torch_xla.sync()
"""
# Without torch, whose CUDA build would have loaded them already.
LOAD = """
import ctypes, pathlib, re, sys
from importlib import metadata
extra = [re.match(r"[\\w-]+", it)[0] for it in metadata.requires("podling") if '"cuda"' in it]
files = {it.name: it.locate() for name in extra for it in metadata.files(name)}
plugin = files["xla_cuda_plugin.so"].read_bytes()
searched = set(re.findall(rb"\\$ORIGIN/\\.\\./\\.\\./(nvidia/\\w+/lib)", plugin))
for name in sys.argv[1:]:
    assert "/".join(files[name].parts[-4:-1]).encode() in searched, files[name]
    ctypes.CDLL(str(files[name]))
    print(name)
"""
LIBRARIES = (
    "libcudart.so.13 libcublas.so.13 libcublasLt.so.13 libcudnn.so.9 libnccl.so.2 libcupti.so.13 "
    "libcufft.so.12 libcusolver.so.12 libcusparse.so.12 libnvrtc.so.13 libnvshmem_host.so.3"
)
FIT = "podling fit --target h100-1 --json -- python train.py >fit.json"


def without_toolkit(command):
    roots = [Path("/usr/local/cuda"), Path("/opt/cuda")]
    roots += [Path(it).resolve().parents[1] for it in [shutil.which("ptxas")] if it]
    hidden = {it.resolve() for it in roots if (it / "nvvm").is_dir()}
    mounts = "".join(f"mount -t tmpfs none {shlex.quote(str(it))}; " for it in hidden)
    return shlex.join(["unshare", "--map-root-user", "--mount", "sh", "-ec", mounts + command])


@pytest.fixture(scope="module")
def environment(dist, tmp_path_factory):
    made = Environment(tmp_path_factory.mktemp("with a space"), "torch")
    made.variables.pop("PJRT_DEVICE")
    (wheel,) = dist.glob("podling-*.whl")
    made.run('pip install "$WHEEL[cuda]"', WHEEL=str(wheel))
    (made.folder / "train.py").write_text(TRAIN)
    return made


def compiler_of(environment):
    return json.loads((environment.folder / "fit.json").read_text())["compiler"]


def test_a_step_compiles_with_the_extra_and_not_without_its_libdevice(environment):
    environment.run(without_toolkit(FIT))
    assert compiler_of(environment) == "cuda"
    nvvm = environment.packages / "nvidia/cu13/nvvm"
    away = nvvm.rename(nvvm.with_name("away"))
    run = environment.attempt(without_toolkit(FIT))
    away.rename(nvvm)
    assert (run.returncode != 0, "libdevice not found" in run.stdout) == (True, True), run.stdout


def test_an_old_toolkit_of_the_systems_is_passed_over(environment, tmp_path):
    (tmp_path / "ptxas").write_text(
        "#!/bin/sh\n"
        '[ "$1" = --version ] && echo "Cuda compilation tools, release 12.0, V12.0.140" && exit\n'
        "echo 'ptxas fatal: this is too old' >&2; exit 255\n"
    )
    (tmp_path / "ptxas").chmod(0o755)
    path = os.pathsep.join([str(tmp_path), environment.variables["PATH"]])
    environment.run(without_toolkit(FIT), PATH=path)
    assert compiler_of(environment) == "cuda"


def test_the_extra_has_the_libraries_where_the_plugin_looks(environment):
    (environment.folder / "load.py").write_text(LOAD)
    loaded = environment.run(without_toolkit(f"python load.py {LIBRARIES}"), LD_LIBRARY_PATH="")
    assert loaded.split() == LIBRARIES.split()
