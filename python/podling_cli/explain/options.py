"""`podling explain`."""

from pathlib import Path
from typing import Annotated

import typer

from podling_cli.explain import command as explaining


def explain(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write a web page too.")
    ] = None,
) -> None:
    """Run a job, and say where its time goes and what to change first."""
    raise typer.Exit(explaining.explain(command or [], as_json, html))
