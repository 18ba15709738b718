"""The install lines of the README and the guide, each in a new environment outside the checkout."""

import re
import shutil
import subprocess
import sys
import textwrap

import pytest
import torch

from support.environments import ROOT, Environment

pytestmark = pytest.mark.long

TORCH = torch.__version__.partition("+")[0]
LARGE = "torch", "xla-cpu-pjrt", "cmake"
DEMO_DATA = "mlxtend", "pillow"
CHECK = """python -c "
import importlib.metadata, sys, torch, torch_xla
assert torch_xla.__file__.startswith(sys.prefix), torch_xla.__file__
assert importlib.metadata.version('torch_xla') == '2.9.0+podling'
assert (torch.ones(2, device='xla') + 1).tolist() == [2, 2]
"
podling --help"""


def install_lines(marker):
    pages = "".join((ROOT / page).read_text() for page in ("README.md", "docs/guide/install.md"))
    blocks = re.findall(r"(?:^    pip .*\n)+", pages, re.MULTILINE)
    (block,) = (block for block in blocks if marker in block)
    return textwrap.dedent(block)


def assert_demo_learns(environment):
    shutil.copytree(ROOT / "examples", environment.folder / "examples")
    printed = environment.run("python examples/resnet_cifar/train.py --epochs 1")
    assert "on xla" in printed
    assert "ran on the CPU" not in printed
    assert float(re.search(r"held-out accuracy: (\S+)%", printed)[1]) > 70, printed


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree's files, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "All"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def test_the_wheel_is_portable_and_pinned(dist, tmp_path):
    wheel, alias = sorted(dist.iterdir())
    assert alias.name == "torch_xla-2.9.0+podling-py3-none-any.whl"
    assert re.fullmatch(rf"podling-[\d.]+\+torch{TORCH}-cp.*-manylinux_2_35_\w+\.whl", wheel.name)
    shutil.unpack_archive(wheel, tmp_path, "zip")
    (info,) = tmp_path.glob("*.dist-info/METADATA")
    assert f"Requires-Dist: torch=={TORCH}\n" in info.read_text()
    (engine,) = tmp_path.rglob("*.so*")
    described = subprocess.check_output(["readelf", "--dynamic", "-V", engine], text=True)
    assert not re.search("RPATH|RUNPATH", described)
    # What Ubuntu 22.04 has.
    assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", described))) <= 35
    assert max(map(int, re.findall(r"GLIBCXX_3\.4\.(\d+)", described))) <= 30


@pytest.mark.parametrize(
    ("release", "complaint"), [("2.9.0", "2.11 or later"), ("newest", "such as 2.14.1")]
)
def test_a_wheel_for_no_supported_torch_is_refused(release, complaint):
    command = [sys.executable, ROOT / "packaging/build_wheels.py", "--torch", release]
    run = subprocess.run(command, capture_output=True, text=True)
    assert (run.returncode, complaint in run.stderr) == (2, True), run.stderr


def test_the_wheel_replaces_torch_xla_and_runs_the_demo_with_no_compiler(dist, tmp_path):
    environment = Environment(tmp_path, "torch", *DEMO_DATA, compiler=False)
    environment.add_original_torch_xla()
    environment.run(install_lines(".whl"), cwd=dist.parent)
    environment.run(CHECK)
    assert_demo_learns(environment)


def test_a_git_url_runs_the_demo(clone, tmp_path):
    environment = Environment(tmp_path, *LARGE, *DEMO_DATA)
    *tools, _ = install_lines(" . ").splitlines(keepends=True)
    environment.run("".join(tools) + install_lines("git+"), URL=clone.as_uri())
    environment.run(CHECK)
    assert_demo_learns(environment)


@pytest.mark.parametrize("how", ["readme", "plain"])
def test_a_checkout_installs_beside_torch(clone, tmp_path, how):
    environment = Environment(tmp_path, *LARGE)
    plain = "pip install . ./packaging/torch_xla"
    environment.run(install_lines(" . ") if how == "readme" else plain, cwd=clone)
    environment.run(CHECK)


def test_with_no_torch_a_plain_install_says_what_to_type(clone, tmp_path):
    run = Environment(tmp_path).attempt("pip install .", cwd=clone)
    assert run.returncode != 0
    assert install_lines(" . ").splitlines()[1] in run.stdout, run.stdout
