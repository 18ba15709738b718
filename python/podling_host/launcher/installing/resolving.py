"""Asks the package index, from this machine, whether a new TPU's hosts can install it all."""

import re
import subprocess
import sys
from pathlib import Path

from podling_host.base.errors import CommandError
from podling_host.launcher.cluster import say
from podling_host.launcher.installing.wheels import Engine

_SECONDS = 120
_UNCHECKED = "--setup could not check the packages from here, and leaves that to the hosts"
_REFUSED = re.compile(r"401\s+Unauthorized|403\s+Forbidden")


def check(engine: Engine, wanted: list[str], glibc: int, folder: Path | None) -> None:
    """`wanted` are lines of a requirements file. Only a conflict raises, as this machine's network
    says nothing of the hosts'."""
    # uv, because pip takes the markers of requirements for the Python that it runs in.
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--no-config", "--no-header"]
    command += [f"--python={sys.executable}", f"--python-version={engine.python.rstrip('t')}.99"]
    command += [f"--python-platform={engine.machine}-manylinux_2_{glibc}", "--color=never"]
    lines = "\n".join([f"podling[tpu] @ {engine.path.resolve().as_uri()}", *wanted])

    def resolve(strategy: str) -> subprocess.CompletedProcess[str]:
        words = [*command, f"--index-strategy={strategy}"]
        return subprocess.run(
            words, input=lines, cwd=folder, capture_output=True, text=True, timeout=_SECONDS
        )

    try:
        run = resolve("unsafe-best-match")  # as pip chooses among indexes
        is_conflict = "No solution found" in run.stderr
        # An index that refuses to answer looks empty, and only this strategy tells them apart.
        if is_conflict and _REFUSED.search((again := resolve("first-index")).stderr):
            run, is_conflict = again, False
    except subprocess.TimeoutExpired:
        say(f"{_UNCHECKED}: it has taken {_SECONDS} s")
        return
    if is_conflict:
        raise CommandError(
            f"--setup would fail on the TPU, with {engine.path.name} and Python {engine.python}:\n"
            f"{run.stderr.strip()}\nMend the requirements, or build with `make wheel PYTHON=... "
            "TORCH=...`. If the hosts are to use another index than this machine does, name it "
            "with --env PIP_INDEX_URL=URL."
        )
    if run.returncode:
        say(f"{_UNCHECKED}:\n{run.stderr.strip()}")
    elif re.search(r"^torch-xla==(?!.*podling)", run.stdout, re.MULTILINE):
        raise CommandError(
            "a requirement brings the original torch-xla, which would replace Podling's files. Put "
            f"the torch_xla wheel of `make wheel` beside {engine.path}."
        )
