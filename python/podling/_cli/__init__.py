"""The `podling` command. Each module here holds the options of one job, and no logic."""

import sys

import typer

from podling._cli import doctor, explain, fit, pack, run
from podling._errors import CommandError

app = typer.Typer(
    help="PyTorch on XLA devices, from a laptop to a TPU pod.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


app.command(context_settings=run.SETTINGS)(run.run)
app.command()(run.logs)
app.command()(run.stop)
app.command()(pack.pack)
app.command(context_settings=run.SETTINGS)(explain.explain)
app.command()(doctor.doctor)
app.command(context_settings=run.SETTINGS)(fit.fit)


def main() -> None:
    try:
        app(prog_name="podling")
    except CommandError as error:
        print(f"podling: {error}", file=sys.stderr)
        sys.exit(error.status)
