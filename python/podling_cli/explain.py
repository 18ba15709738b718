"""`podling explain`: runs a command under observation."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from podling_host.base.errors import CommandError
from podling_host.explain.explanation import Explanation


def _run(command: list[str], folder: str, owns_output: bool) -> int:
    # Ctrl-C reaches the command too, and is the way to explain the start of a long job. With a
    # handler here the command heeds it even in a script's background, where it would be ignored.
    signal.signal(signal.SIGINT, lambda *_: None)
    try:
        process = subprocess.Popen(
            command,
            env={**os.environ, "PODLING_EXPLAIN": folder},
            stdout=None if owns_output else sys.stderr,
        )
    except OSError as error:
        raise CommandError(
            f"explain: cannot start {command[0]!r}: {error.strerror}. "
            "Give a whole command, such as: -- python train.py"
        ) from None
    signal.signal(signal.SIGTERM, lambda *_: process.send_signal(signal.SIGINT))
    status = process.wait()
    return status if status >= 0 else 128 - status


def explain(
    command: Annotated[list[str] | None, typer.Argument(metavar="-- COMMAND...")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    html: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write a web page too.")
    ] = None,
) -> None:
    """Run a job, and say where its time goes and what to change first."""
    if not command:
        raise CommandError("give the command after `--`, as in: podling explain -- python train.py")
    if html and (html.is_dir() or not os.access(html.absolute().parent, os.W_OK)):
        raise CommandError(f"explain: cannot write {html}. Name a file in a folder that exists.")
    with tempfile.TemporaryDirectory() as folder:
        status = _run(command, folder, not as_json)
        processes = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    was_interrupted = status == 128 + signal.SIGINT
    explanation = Explanation().analyse(processes, 0 if was_interrupted else status)
    print(json.dumps(explanation.as_dict(), indent=1) if as_json else f"\n{explanation}")
    if html:
        html.write_text(explanation.as_html(), encoding="utf-8", errors="replace")
    raise typer.Exit(status or int(explanation.as_dict()["outcome"] == "no steps"))
