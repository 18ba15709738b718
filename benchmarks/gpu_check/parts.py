"""What each part of the check does."""

import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from gpu_check import outcomes, timing
from gpu_check.environment import Environment
from gpu_check.running import PartError, Run

LEFT_OUT = {
    **dict.fromkeys(
        ("benchmarks", "cli", "diagnostics", "docs", "engine", "runtime"), "they are about the CPU"
    ),
    **dict.fromkeys(("checkpoints", "data", "storage"), "they need the storage emulator"),
    **dict.fromkeys(("install", "integrations"), "they need a network"),
    **dict.fromkeys(
        ("cluster", "distributed", "job", "launcher", "spmd"), "they need several devices"
    ),
    "tpu": "they need libtpu",
}
_REHEARSED_TESTS = ["tests/eager/test_storage.py"]
_DEMO_FIGURES = ("held-out accuracy:", "images per second:", "compiles:")
# A product needs cuBLAS or Triton, and a sine libdevice.
_PROBE = """
import os, jax, torch, torch_xla, transformers
x = torch.ones(64, 64, device="xla")
assert (x @ x).sin().cpu().allclose(torch.tensor(64.0).sin())
assert torch_xla.runtime.device_type() == os.environ["PJRT_DEVICE"]
device = torch.cuda.get_device_name() if os.environ["PJRT_DEVICE"] == "CUDA" else "The CPU"
versions = ", ".join(f"{it.__name__} {it.__version__}" for it in (torch, jax, transformers))
print(f"machine: {device}, with {versions} and cuDNN {torch.backends.cudnn.version()}.")
"""


def _cores() -> int:
    return len(os.sched_getaffinity(0))


def _borrow_engine(environment: Environment) -> None:
    for module in ("podling._engine", "podling._build"):
        spec = find_spec(module)
        assert spec is not None
        shutil.copy(str(spec.origin), environment.packages / "podling")


def build(environment: Environment, run: Run) -> None:
    environment.create()
    pip = [environment.python, "-m", "pip", "--disable-pip-version-check", "install"]
    pip += ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    if wheels := environment.missing_wheels():
        run.command(*pip, *wheels)
    settings = [f"build-dir={environment.folder / 'cmake'}"]
    settings += [f"cmake.define.PJRT_INCLUDE_DIR={environment.kit}"]
    if environment.is_rehearsal:  # CMake configures, and compiles nothing
        settings += ["build.targets=rebuild_cache", "install.components=none"]
    # Files that the checkout has lost would stay behind.
    for package in ("podling", "torch_xla"):
        shutil.rmtree(environment.packages / package, ignore_errors=True)
    options = [f"--config-settings={setting}" for setting in settings]
    run.command(*pip, "--verbose", *options, ".", CMAKE_BUILD_PARALLEL_LEVEL=str(_cores()))
    run.command(*pip, "./packaging/torch_xla")
    if environment.is_rehearsal:
        _borrow_engine(environment)
    run.notes.append(run.answer("machine: ", environment.python, "-c", _PROBE))


def _pytest(environment: Environment, run: Run, name: str, *arguments: str) -> None:
    record = environment.folder / "progress" / f"{name}.jsonl"
    command = [environment.python, "-m", "pytest", "-p", "gpu_check.pytest_plugin"]
    command += [f"--outcomes={record}", "-p", "no:cacheprovider", "-q", "--tb=short", *arguments]
    # These programs are tiny and many, and timing each one's kernels would take most of the run.
    flags = f"--xla_gpu_autotune_level=0 {run.variables.get('XLA_FLAGS', '')}"
    with tempfile.TemporaryDirectory() as cache:
        variables = {"XLA_FLAGS": flags, "XLA_PERSISTENT_CACHE_PATH": cache, "OMP_NUM_THREADS": "2"}
        try:
            run.command(*command, **variables)
        finally:
            run.notes += outcomes.summary(record)


def kernels(environment: Environment, run: Run) -> None:
    _pytest(environment, run, "kernels", "tests/gpu")


def tests(environment: Environment, run: Run) -> None:
    reasons = [f"- `{folder}`: {why}" for folder, why in LEFT_OUT.items()]
    run.notes.append("\n".join(["Folders of `tests/` that are left out:", *reasons]))
    ignored = [f"--ignore={Path('tests', folder)}" for folder in (*LEFT_OUT, "gpu")]
    # A worker holds up to a few GB of the GPU's memory.
    workers = 1 if environment.is_rehearsal else min(_cores(), 12)
    chosen = _REHEARSED_TESTS if environment.is_rehearsal else ["tests"]
    options = [f"--numprocesses={workers}", "--dist=loadfile", "-m", "not long"]
    _pytest(environment, run, "tests", *options, *ignored, *chosen)


def demo(environment: Environment, run: Run) -> None:
    command = [environment.python, "examples/resnet_cifar/train.py"]
    if environment.is_rehearsal:
        command += ["--epochs=1", "--batch-size=100"]
    lines = run.command(*command).splitlines()
    figures = dict(line.split(":", 1) for line in lines if line.startswith(_DEMO_FIGURES))
    run.notes.append("\n".join(f"- {name}: {value.strip()}" for name, value in figures.items()))
    least = 50 if environment.is_rehearsal else 95
    if float(figures["held-out accuracy"].strip(" %")) < least:
        raise PartError(f"failed, as its accuracy is under {least}%")


PARTS: dict[str, Callable[[Environment, Run], None]] = {
    "build": build,
    "kernels": kernels,
    "tests": tests,
    "demo": demo,
    **{f"bench-{name}": functools.partial(timing.compare, name) for name in timing.MODELS},
}
