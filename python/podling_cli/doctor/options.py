"""`podling doctor`."""

import contextlib
import signal
import sys
from typing import Annotated

import typer


def doctor(
    full: Annotated[
        bool, typer.Option("--full", help="Compare training and collectives with the CPU too.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    timeout: Annotated[
        int, typer.Option("--timeout", metavar="SECONDS", min=1, help="For each check.")
    ] = 180,
) -> None:
    """Check the installation and the devices, and say how to mend what fails."""
    from podling_cli.doctor import examining, findings

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # stops the checks
    with contextlib.closing(examining.examine(full, timeout)) as found:
        raise typer.Exit(findings.show(found, as_json))
