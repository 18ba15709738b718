"""Has each side of a row compiled, in a process of its own, and reads the results."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

from podling.dry_run import targets
from podling.dry_run.cost import Cost, cost_of
from programs.chips import CHIPS
from programs.report import Compiled
from programs.rows import ROWS

HERE = Path(__file__).resolve().parent
_WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net"]


class CompileError(RuntimeError):
    pass


def rates_of(chip: str) -> targets.Rates:
    return targets.parse(f"{chip}-8").rates


def libtpu() -> str | None:
    spec = find_spec("libtpu")
    installed = str(Path(spec.origin).with_name("libtpu.so")) if spec and spec.origin else None
    return os.environ.get("TPU_LIBRARY_PATH") or installed


def _run(command: list[str], variables: dict[str, str]) -> subprocess.CompletedProcess[str]:
    paths = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    variables = {**os.environ, "PYTHONPATH": paths, "TPU_SKIP_MDS_QUERY": "1", **variables}
    try:
        return subprocess.run(command, env=variables, capture_output=True, text=True)
    except OSError as error:
        raise CompileError(f"cannot run {command[0]}: {error.strerror}") from None


def _compiler_variables(chip: str) -> dict[str, str]:
    if CHIPS[chip] == "tpu":
        # libtpu asks the cloud for whichever of these is missing.
        described = {"TPU_ACCELERATOR_TYPE": f"{chip.replace('v5e', 'v5litepod')}-8"}
        described |= {"TPU_WORKER_HOSTNAMES": "localhost", "TPU_WORKER_ID": "0"}
        return described | {"TPU_LIBRARY_PATH": libtpu() or ""}
    # XLA builds attention's graphs with cuDNN, which comes with torch.
    spec = find_spec("nvidia")
    packages = (spec and spec.submodule_search_locations) or ()
    folders = [str(folder) for root in packages for folder in sorted(Path(root).glob("*/lib"))]
    folders += filter(None, [os.environ.get("LD_LIBRARY_PATH")])
    return {"LD_LIBRARY_PATH": os.pathsep.join(folders)}


def jax_side(
    row: str, chip: str, sizes: list[str], folder: Path, python: str, cache: Path
) -> Compiled:
    can_isolate = shutil.which("unshare") and not _run([*_WITHOUT_NETWORK, "true"], {}).returncode
    command = [python, "-m", "programs.jax_compile", row, chip, str(cache), *sizes]
    variables = {"JAX_PLATFORMS": "cpu", **_compiler_variables(chip)}
    done = _run([*_WITHOUT_NETWORK, *command] if can_isolate else command, variables)
    if done.returncode:
        raise CompileError(done.stderr[-3000:])
    results = Path(done.stdout.splitlines()[-1])
    for suffix in ("mlir", "hlo"):
        shutil.copyfile(results / f"step.{suffix}", folder / f"jax.{suffix}")
    memory = json.loads((results / "memory.json").read_text())
    cost = cost_of((results / "step.hlo").read_text(), rates_of(chip))
    return Compiled(cost, memory["temporary_bytes"], 1)


def podling_side(row: str, chip: str, sizes: list[str], folder: Path) -> Compiled:
    stablehlo = folder / "podling.mlir"
    for stale in (stablehlo, *folder.glob("step-*.hlo")):
        stale.unlink(missing_ok=True)
    fit = [sys.executable, "-m", "podling_cli", "fit", "--json"]
    fit += ["--target", f"{chip}-{ROWS[row].devices}"]
    job = ["--", sys.executable, str(HERE / "job.py"), row, *sizes]
    if ROWS[row].is_searched:
        fit += ["--plan", str(folder / "plan.json")]
        if (done := _run([*fit, "--search", *job], {})).returncode:
            raise CompileError((done.stdout + done.stderr)[-3000:])
        (folder / "search.json").write_text(done.stdout)
    fit += ["--whole"] if CHIPS[chip] == "tpu" else []
    saving = {"XLA_SAVE_TENSORS_FILE": str(stablehlo), "XLA_SAVE_TENSORS_FMT": "stablehlo"}
    done = _run([*fit, "--hlo", str(folder), *job], saving)
    texts = [path.read_text() for path in sorted(folder.glob("step-*.hlo"))]
    # A step that does not fit, status 1, still has a cost.
    if done.returncode not in (0, 1) or not texts:
        raise CompileError((done.stdout + done.stderr)[-3000:])
    (folder / "fit.json").write_text(done.stdout)
    memory = json.loads(done.stdout)["step"]["memory"]
    cost = sum((cost_of(text, rates_of(chip)) for text in texts), Cost())
    return Compiled(cost, memory["temporary_bytes"], len(texts))
