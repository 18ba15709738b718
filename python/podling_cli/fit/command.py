"""Starts a command as a dry run, and follows it to its end."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from podling.dry_run import outputs, targets
from podling.dry_run.journal import Event, Journal, Settings
from podling.dry_run.targets import Target
from podling_cli.fit import findings, proxy, sandbox
from podling_host.base.errors import CommandError
from podling_host.base.plan import Plan

_OUTPUT_BYTES = 10_000
_OUTPUT_LINES = 60
_SLOW_LINES = 10_000


def _progress(event: Event, settings: Settings, compiler: str) -> str | None:
    if event["kind"] == "compiling":
        is_slow = compiler == "libtpu" and settings.whole and event["lines"] > _SLOW_LINES
        warning = ". libtpu may take minutes and several GB for it, because of --whole"
        return f"compiling a program of {event['lines']:,} lines{warning * is_slow}"
    if event["kind"] != "start" or settings.estimate or compiler != "cpu":
        return None
    target = targets.parse(settings.target)
    if target.tpu and not target.tpu.topology:
        return "estimating with XLA's CPU compiler, as the TPU's is used only for v4 and later"
    return (
        f"estimating with XLA's CPU compiler. For the {target.hardware}'s own figures: "
        f"pip install {target.plugin.requirement}"
    )


def _variables(journal: Journal, target: Target, plan: Plan | None) -> dict[str, str]:
    variables = {
        "PODLING_DRY_RUN": str(journal.folder),
        "PYTHONUNBUFFERED": "1",
        "WANDB_MODE": "disabled",  # placeholders must not reach an experiment's charts
    }
    if plan:
        variables["PODLING_PLAN"] = plan.to_json()
    if target.tpu:
        variables |= {"PODLING_SIMULATE": target.name, "PODLING_SIMULATE_ANNOUNCED": target.name}
    else:
        variables["PJRT_DEVICE"] = "CUDA"
    # The job's hosts and this host's devices are not the target's.
    replaced = ("CPU_NUM_DEVICES", "PODLING_HOSTS", "PODLING_HOST_INDEX", "PODLING_SIMULATE")
    inherited = {name: value for name, value in os.environ.items() if name not in replaced}
    return inherited | variables


def _follow(script: sandbox.Sandbox, journal: Journal) -> list[Event]:
    events: list[Event] = []
    compiler = ""
    while True:
        status = script.wait(0.1)
        for event in journal.news():
            events.append(event)
            compiler = event.get("compiler", compiler)
            if progress := _progress(event, journal.settings, compiler):
                print(f"podling fit: {progress}", file=sys.stderr, flush=True)
            if event["kind"] == "end":
                return events
        if status is not None:
            how = f"status {status}" if status > 0 else f"signal {-status}"
            return [
                *events,
                {"kind": "end", "reason": "failed" if status else "finished", "detail": how},
            ]


def last_output(journal: Journal) -> str:
    with (journal.folder / "output").open("rb") as file:
        file.seek(max(os.fstat(file.fileno()).st_size - _OUTPUT_BYTES, 0))
        lines = file.read().decode(errors="replace").splitlines()
    return "\n".join(f"  | {line}" for line in lines[-_OUTPUT_LINES:])


def _check_hlo_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise CommandError(
            f"fit: --hlo cannot write in {folder}: {error.strerror}. Name another folder."
        ) from None


def _leave_hlo(texts: list[Path], folder: Path) -> bool:
    for older in folder.glob("step-*.hlo"):  # they would pass for parts of this step
        if older.stem.removeprefix("step-").isdigit():
            older.unlink()
    if not (texts and all(map(Path.exists, texts))):
        return False
    for number, text in enumerate(texts):
        shutil.copyfile(text, folder / f"step-{number}.hlo")
    return True


def parse_target(target: str, price: float | None, steps: int | None) -> Target:
    try:
        chosen = targets.parse(target)
    except ValueError as error:
        raise CommandError(f"fit: --target {error}") from None
    if (price is None) != (steps is None):
        raise CommandError("fit: a cost needs both --price and --steps.")
    if price is not None and steps is not None and not (0 <= price < 1e9 and 0 < steps < 1e15):
        raise CommandError(
            f"fit: expected a --price from 0 to 1e9 and --steps from 1 to 1e15, but got {price} "
            f"and {steps}."
        )
    return chosen


@contextlib.contextmanager
def dry_run(
    command: Sequence[str], settings: Settings, plan: Plan | None, network: bool
) -> Iterator[tuple[Journal, list[Event]]]:
    with tempfile.TemporaryDirectory(prefix="podling-fit-", ignore_cleanup_errors=True) as folder:
        journal = Journal.create(Path(folder), settings)
        with (
            sandbox.isolated(command, journal.folder) as script,
            proxy.serving(script.listener, journal.folder, network) as proxies,
        ):
            script.start(_variables(journal, targets.parse(settings.target), plan) | proxies)
            events = _follow(script, journal)
        yield journal, events


def fit(
    command: Sequence[str],
    settings: Settings,
    price: float | None = None,
    steps: int | None = None,
    hlo: Path | None = None,
    network: bool = False,
    plan: Plan | None = None,
) -> findings.Findings:
    chosen = parse_target(settings.target, price, steps)
    if hlo:
        _check_hlo_folder(hlo)
    settings = replace(settings, keeps_hlo=bool(hlo))
    with dry_run(command, settings, plan, network) as (journal, events):
        undelivered = outputs.deliver(events)
        found = findings.draw(events, chosen, last_output(journal), network)
        found["notes"] += undelivered
        if hlo:
            step = found["step"]
            numbers = findings.step_programs(events, step["number"]) if step else []
            if not _leave_hlo([*map(journal.hlo_path, numbers)], hlo):
                found["notes"].append(
                    f"No HLO was left in {hlo}: the compiler gave none for a step."
                )
    return (
        found if price is None or steps is None else findings.with_cost(found, chosen, price, steps)
    )
