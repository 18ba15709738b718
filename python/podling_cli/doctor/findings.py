"""What the checks have found, as text or JSON."""

import dataclasses
import json
import platform
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from podling_host.base import atomic
from podling_host.base.environment import VARIABLES, variable
from podling_host.base.errors import CommandError

_PACKAGES = (
    *("podling", "torch_xla", "torch", "numpy"),
    *("xla-cpu-pjrt", "libtpu", "jax-cuda13-pjrt", "jax-cuda12-pjrt", "jax", "jaxlib"),
)
_REPORTED = ("CPU_", "LIBTPU_", "MEGASCALE_", "PJRT_", "PODLING_SIMULATE", "TPU_", "XLA_")
_INDENT = " " * 23


def _fill(text: str) -> str:
    return textwrap.fill(text, 100 - len(_INDENT), break_long_words=False, break_on_hyphens=False)


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["ok", "warning", "failed", "skipped"]
    detail: str
    remedy: str | None = None

    def __str__(self) -> str:
        text = self.detail + (f"\nRemedy: {self.remedy}" if self.remedy else "")
        # Indented lines are commands, which must stay whole to be copied.
        text = "\n".join(line if line[:1] == " " else _fill(line) for line in text.splitlines())
        head = f"{self.status.upper() if self.status == 'failed' else self.status:9}{self.check}"
        return head.ljust(len(_INDENT)) + textwrap.indent(text, _INDENT).lstrip()


def versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for package in _PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def _save(report: dict[str, Any], path: Path) -> None:
    """With what a bug report needs of the machine, and no variable that may hold a secret."""
    settings = {
        name: value
        for name in VARIABLES
        if name.startswith(_REPORTED) and (value := variable(name))
    }
    whole = report | {"system": platform.platform(), "variables": settings}
    try:
        with atomic.write_through(path) as file:
            file.write(json.dumps(whole, indent=2).encode())
    except OSError as error:
        raise CommandError(f"cannot write the report to {path}: {error.strerror}.") from None


def show(findings: Iterable[Finding], as_json: bool, file: Path | None = None) -> int:
    """Print each as it comes, and return the exit status."""
    installed, seen = versions(), []
    if not as_json:
        listed = ", ".join(f"{name} {version}" for name, version in installed.items())
        print(Finding("versions", "ok", listed), flush=True)
    for finding in findings:
        seen.append(finding)
        if not as_json:
            print(finding, flush=True)
    failed = [it.check for it in seen if it.status == "failed"]
    report = {"ok": not failed, "versions": installed, "checks": [*map(dataclasses.asdict, seen)]}
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        print(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing failed.")
    if file:
        _save(report, file)
        if not as_json:
            print(f"To report a bug, attach {file.absolute()}")
    return 1 if failed else 0
