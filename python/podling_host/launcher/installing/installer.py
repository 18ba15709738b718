"""Runs on a host, with any Python from 3.8: `python3 installer.py PLAN`, where PLAN is JSON.

Beside it are the wheels, and a copy of pip for a Python that has none.
"""

from __future__ import annotations

import json
import os
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

_HERE = Path(__file__).parent
_ASK_VERSION = "import sys; print('%d.%d%s' % (*sys.version_info[:2], sys.abiflags))"
_INSTALL = ("install", "--quiet", "--disable-pip-version-check")


def _fail(text: str) -> NoReturn:
    sys.exit(f"--setup: {text}")


def _run(*command: str | Path, failure: str, **variables: str) -> None:
    if subprocess.call(command, env={**os.environ, **variables}):
        _fail(failure)


def _output(*command: str | Path) -> str | None:
    try:
        run = subprocess.run(command, capture_output=True, text=True)
    except OSError:
        return None
    return None if run.returncode else run.stdout.strip()


def _version(python: str | Path) -> str | None:
    return _output(python, "-Ic", _ASK_VERSION)


def _has_pip(python: str | Path) -> bool:
    return _output(python, "-m", "pip", "--version") is not None


def _pip(python: str | Path) -> list[str | Path]:
    return [python, "-m", "pip"] if _has_pip(python) else [python, _HERE / "pip"]


def _choose(engines: list[dict[str, Any]], python: str | None) -> dict[str, Any]:
    machine, (libc, release) = platform.machine(), platform.libc_ver()
    glibc = [int(part) for part in release.split(".")[:2]] if libc == "glibc" else []
    fitting = [it for it in engines if it["machine"] == machine and it["glibc"] <= glibc]
    if not fitting:
        _fail(
            f"this host is {machine} with {libc or 'no glibc'} {release}, and no wheel is for "
            "that. Run `make wheel` on such a system, naming it with ARGS=--platform=TAG."
        )
    for engine in fitting:
        if python in (None, engine["python"]):
            return engine
    _fail(
        f"the conda environment has Python {python}, but the wheel is for {fitting[0]['python']}. "
        f"Name an environment with that, drop --conda-env, or run `make wheel "
        f"PYTHON=python{python}`."
    )


def _base_python(version: str, environment: Path) -> str:
    """The host's own if it has that version, else one that uv downloads."""
    for name in (sys.executable, shutil.which(f"python{version}")):
        if name and _version(name) == version and _output(name, "-Ic", "import venv") is not None:
            return os.path.realpath(name)
    print(f"fetching Python {version}, which the wheel needs and this host lacks", flush=True)
    instead = f"Or install python{version} on the host."
    _run(
        *_pip(sys.executable),
        *(*_INSTALL, "--no-user", "--target", _HERE / "uv", "uv>=0.9"),
        failure=f"cannot install uv. The host must reach PyPI, or --env PIP_INDEX_URL. {instead}",
    )
    _run(
        *(_HERE / "uv/bin/uv", "venv", "--quiet", "--no-config", "--no-project"),
        *("--python", version, _HERE / "fetched"),
        failure=f"uv cannot download Python {version}. The host must reach the internet, or "
        f"--env UV_PYTHON_INSTALL_MIRROR. {instead}",
        UV_PYTHON_INSTALL_DIR=str(environment.with_name("python")),
    )
    return os.path.realpath(_HERE / "fetched/bin/python")


def _create(environment: Path, base: str) -> None:
    python = environment / "bin/python"
    _run(base, "-m", "venv", "--without-pip", environment, failure=f"cannot make {environment}.")
    # Ubuntu keeps ensurepip in a package of its own, python3-venv.
    if _output(python, "-m", "ensurepip", "--default-pip") is None:
        failure = "cannot install pip. The host must reach PyPI, or --env PIP_INDEX_URL."
        _run(*_pip(python), *_INSTALL, "pip", failure=failure)


def _install(python: str | Path, wheel: str, plan: dict[str, Any]) -> None:
    pip, failure = [*_pip(python), *_INSTALL], "pip has failed, as it says above."
    others = [_HERE / name for name in plan["others"]]
    if plan["requirements"]:
        others += ["-r", os.path.expanduser(plan["requirements"])]
    _run(*pip, f"{_HERE / wheel}[{plan['extra']}]", *others, failure=failure)
    # pip takes a rebuilt wheel of the same version for installed.
    _run(*pip, "--force-reinstall", "--no-deps", _HERE / wheel, failure=failure)


def _into_conda(plan: dict[str, Any]) -> None:
    if not Path(sys.prefix, "conda-meta").is_dir():
        wanted = plan["engines"][0]["python"]
        _fail(f"the conda environment has no Python. Run in it: conda install python={wanted}")
    _install(sys.executable, _choose(plan["engines"], _version(sys.executable))["name"], plan)


def _into_own(environment: Path, plan: dict[str, Any]) -> None:
    engine, python = _choose(plan["engines"], None), environment / "bin/python"
    if _version(python) == engine["python"] and _has_pip(python):
        _install(python, engine["name"], plan)
        return
    base, previous = _base_python(engine["python"], environment), _HERE / "previous"
    if environment.exists():
        print(f"replacing {environment} with one for Python {engine['python']}", flush=True)
        environment.rename(previous)
    try:
        _create(environment, base)
        _install(python, engine["name"], plan)
    except BaseException:
        shutil.rmtree(environment, ignore_errors=True)
        if previous.exists():
            previous.rename(environment)
        raise


def main(plan: dict[str, Any]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: _fail("it was stopped."))
    try:
        if plan["environment"]:
            _into_own(Path.home() / plan["environment"], plan)
        else:
            _into_conda(plan)
    finally:
        shutil.rmtree(_HERE, ignore_errors=True)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
