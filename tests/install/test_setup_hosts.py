"""--setup on a real sshd host that lacks the wheel's Python. tests/install has the real wheel."""

import os
import shutil
import subprocess
import sys

import pytest

from support.bare_host import HOST, bare_host, offer_python, other_python
from support.launches import Launcher, texts_of
from support.packages import MACHINE, PYTHON, make_dist, make_wheel, repack

pytestmark = pytest.mark.long

SHOW = "import podling, sys, torch; print('3.%d' % sys.version_info[1], podling.NAME)"
WORKS = [f"{PYTHON} small podling"]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    make_wheel(folder, "torch", "2.16.0")
    repack(folder, "pip")
    repack(folder, "uv")
    offer_python(folder)
    return folder


class Host:
    def __init__(self, network, folder):
        self.home = network.home(HOST)
        self.environment = self.home / ".local/share/podling/venv"
        self._podling = Launcher(folder, network.inside("hub"))
        self._where = "--hosts", HOST, "--ssh-config", network.config

    def run(self, *options):
        return self._podling("run", *self._where, *options, "--", "python", "-c", SHOW)


@pytest.fixture
def host(index, tmp_path_factory, tmp_path):
    with bare_host(tmp_path_factory.mktemp("network"), index, other_python()) as network:
        yield Host(network, tmp_path)


def test_the_wheels_python_replaces_another_once_all_is_installed(host, tmp_path):
    make_dist(tmp_path / "dist")
    subprocess.run([other_python(), "-m", "venv", "--without-pip", host.environment], check=True)
    (old := host.environment / "old").touch()
    (tmp_path / "requirements.txt").write_text("absent\n")
    run = host.run("--setup")
    assert (run.returncode, "No matching distribution found for absent" in run.stderr) == (1, True)
    assert f"fetching Python {PYTHON}" in run.stdout
    assert old.exists()

    (tmp_path / "requirements.txt").write_text("torch_xla\n")
    run = host.run("--setup")
    assert (run.returncode, texts_of(run.stdout)[:1]) == (0, WORKS), run.stderr
    assert not old.exists()
    assert (host.environment / "bin/python").resolve().is_relative_to(host.home)
    assert not any(host.environment.with_name("wheels").iterdir())
    assert texts_of(host.run().stdout) == WORKS


def test_a_python_that_cannot_be_fetched_and_a_wheel_for_another_machine(host, tmp_path):
    make_dist(tmp_path / "dist", python="3.99")
    run = host.run("--setup")
    assert (run.returncode, "uv cannot download Python 3.99" in run.stderr) == (1, True), run.stderr
    make_dist(tmp_path / "other", platform="manylinux_2_17_s390x")
    make_dist(tmp_path / "other", platform=f"manylinux_2_99_{MACHINE}")
    run = host.run("--setup", "--wheel", "other")
    assert (run.returncode, f"this host is {MACHINE} with glibc" in run.stderr) == (1, True)
    assert not host.environment.exists()


def test_a_conda_environment_keeps_its_python(host, tmp_path):
    prefix, conda = host.home / "envs/mine", host.home / "miniconda3/bin/conda"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", prefix], check=True)
    conda.parent.mkdir(parents=True)
    conda.write_text("#!/bin/sh\necho 'conda() { PATH=$HOME/envs/$2/bin:$PATH; }'\n")
    conda.chmod(0o755)
    (prefix / "conda-meta").mkdir()
    os.utime(make_dist(tmp_path / "old"), (0, 0))
    make_dist(tmp_path / "dist", python="3.99")
    options = "--setup", "--conda-env", "mine"
    assert f"has Python {PYTHON}, but the wheel is for 3.99" in host.run(*options).stderr
    shutil.copytree(tmp_path / "old", tmp_path / "dist", dirs_exist_ok=True)
    assert "has no Python" in host.run("--setup", "--conda-env", "empty").stderr
    run = host.run(*options)
    assert texts_of(run.stdout) == WORKS, run.stderr
    assert not host.environment.exists()
