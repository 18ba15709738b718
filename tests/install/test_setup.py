"""`podling run --setup` with the real wheel, on an sshd host whose only Python is another."""

import subprocess
import sys

import pytest

from podling_host.launcher.installing import resolving, wheels
from podling_host.launcher.options import Options
from support import launches
from support.bare_host import HOST, bare_host, offer_python, other_python
from support.launches import Launcher, texts_of
from support.packages import PYTHON, make_wheel

pytestmark = pytest.mark.long

TRAIN = """
import sys
from importlib import metadata

import torch
import torch_xla
import torch_xla.core.xla_model as xm


def main(index):
    weight = torch.zeros(1, device="xla", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.25)
    for _ in range(40):
        optimizer.zero_grad()
        ((weight - 2 - 2 * index) ** 2).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)
    python = f"3.{sys.version_info.minor}"
    print(f"{weight.item():.3f} {python} {metadata.version('torch_xla')} {sys.prefix}")


if __name__ == "__main__":
    torch_xla.launch(main)
"""


def test_the_real_wheel_trains_on_a_host_with_another_python(dist, tmp_path, monkeypatch):
    python, index, code = other_python(), tmp_path / "index", tmp_path / "code"
    (wheel,) = dist.glob("podling-*.whl")
    download = "pip", "download", "--quiet", "--dest", index, f"{wheel}[simulate]"
    subprocess.run([sys.executable, "-m", *download], check=True)
    offer_python(index)
    code.mkdir()
    (code / "train.py").write_text(TRAIN)
    (code / "requirements.txt").write_text("torch>=2.11\ntorch_xla\n")
    (tmp_path / "network").mkdir()
    monkeypatch.setattr(launches, "PATIENCE", 3600)
    with bare_host(tmp_path / "network", index, python) as network:
        podling, home = Launcher(tmp_path, network.inside("hub")), network.home(HOST)
        on_host = ["run", "--hosts", HOST, "--ssh-config", network.config]
        on_host += ["--env", "PJRT_DEVICE=CPU", "--env", "CPU_NUM_DEVICES=2"]
        run = podling(*on_host, "--sync", code, "--setup", "--wheel", dist, "python", "train.py")
        assert run.returncode == 0, run.stderr
        assert f"fetching Python {PYTHON}" in run.stdout
        trained = f"3.000 {PYTHON} 2.9.0+podling {home}/.local/share/podling/venv"
        assert texts_of(run.stdout).count(trained) == 2, run.stdout
        doctor = podling(*on_host, "podling", "doctor")
        assert (doctor.returncode, "warning" in doctor.stdout) == (0, False), doctor.stdout
    subprocess.run(["rm", "-rf", index, home], check=True)  # 9 GB, which pytest would keep


def test_the_real_wheel_resolves_against_the_real_index(dist, tmp_path, capsys):
    (engine,) = wheels.find(Options(["true"], setup=True, wheels=[dist])).engines
    # Not every index serves libtpu.
    stand_in = f"libtpu @ {make_wheel(tmp_path, 'libtpu', '0.0.42').as_uri()}"
    resolving.check(engine, [stand_in, "torchvision"], 35, None)
    assert capsys.readouterr().err == ""
    with pytest.raises(RuntimeError, match=r"torchvision==0\.24\.0"):
        resolving.check(engine, [stand_in, "torchvision==0.24.0"], 35, None)
