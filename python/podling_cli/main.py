"""The subcommands of `podling`, and its errors."""

import sys

import typer

from podling_cli import explain, pack, run
from podling_cli.doctor.options import doctor
from podling_cli.fit.options import fit
from podling_host.base.errors import CommandError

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
app.command()(doctor)
app.command(context_settings=run.SETTINGS)(fit)


def main() -> None:
    try:
        app(prog_name="podling")
    except CommandError as error:
        print(f"podling: {error}", file=sys.stderr)
        sys.exit(error.status)
