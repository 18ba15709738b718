"""The options of `podling fit`."""

import json
import math
import signal
import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from podling_cli.run import read_plan
from podling_host.base.errors import CommandError


def fit(
    command: Annotated[
        list[str], Argument(metavar="-- COMMAND...", help="Such as: python train.py")
    ],
    target: Annotated[str, Option(metavar="TYPE", help="Such as v5e-8 or h100-8.")],
    price: Annotated[float | None, Option(help="Of one chip for an hour.")] = None,
    steps: Annotated[int | None, Option(help="How many the real run takes.")] = None,
    estimate: Annotated[
        bool,
        Option("--estimate", help="Use XLA's CPU compiler even if the target's is installed."),
    ] = False,
    whole: Annotated[
        bool, Option("--whole", help="Let libtpu finish large programs, which is much slower.")
    ] = False,
    placeholder: Annotated[
        float, Option(help="What the script gets when it reads a value from the device.")
    ] = math.nan,
    hlo: Annotated[
        Path | None,
        Option(metavar="FOLDER", help="Leave the step's optimized HLO there, as step-N.hlo."),
    ] = None,
    network: Annotated[
        bool, Option("--network", help="Let the script read from buckets and web servers.")
    ] = False,
    search: Annotated[
        bool, Option("--search", help="Find the fastest plan that fits, and write it to --plan.")
    ] = False,
    plan: Annotated[
        Path | None,
        Option(metavar="FILE", help="Split the model as it says. --search writes plan.json."),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the findings as JSON.")] = False,
) -> None:
    """Tell whether a training script fits on TPUs or GPUs, without them and without running it.

    Whatever the script does to files is thrown away.

    The exit status is 0 if it fits, 1 if it does not, and 2 if there is no answer.
    """
    from podling.dry_run.journal import Settings
    from podling_cli.fit import command as dry_run
    from podling_cli.fit import search as plan_search
    from podling_cli.fit import text

    for number in (signal.SIGTERM, signal.SIGHUP):  # so that temporary folders are removed
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    if search and hlo:
        raise CommandError("fit: --hlo goes with one plan. Search first, then pass that --plan.")
    settings = Settings(target, estimate, placeholder, whole)
    if search:
        path = plan or Path("plan.json")
        found = plan_search.search(command, settings, path, price, steps, network)
    else:
        given = read_plan(plan) if plan else None
        found = dry_run.fit(command, settings, price, steps, hlo, network, given)
    render = plan_search.render if search else text.render
    print(json.dumps(found, indent=2) if as_json else render(found))
    raise Exit(0 if found["fits"] else 1)
