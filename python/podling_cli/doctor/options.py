"""`podling doctor`."""

import contextlib
import signal
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from podling_host.base.environment import variable


def doctor(
    full: Annotated[
        bool, typer.Option("--full", help="Compare far more with the CPU, and write a report.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    timeout: Annotated[
        int, typer.Option("--timeout", metavar="SECONDS", min=1, help="For each check.")
    ] = 180,
    report: Annotated[
        Path | None,
        typer.Option(
            "--report", metavar="FILE", help="The report, if not podling-doctor-TIME.json."
        ),
    ] = None,
) -> None:
    """Check the installation and the devices, and say how to mend what fails."""
    from podling_cli.doctor import examining, findings

    if full and report is None:
        host = f"-host{index}" if (index := variable("PODLING_HOST_INDEX")) else ""
        report = Path(f"podling-doctor-{time.strftime('%Y%m%d-%H%M%S')}{host}.json")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # stops the checks
    with contextlib.closing(examining.examine(full, timeout)) as found:
        raise typer.Exit(findings.show(found, as_json, report))
