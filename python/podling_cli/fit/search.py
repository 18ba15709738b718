"""`podling fit --search`: finds the fastest plan that fits, and writes it to a file."""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from podling.dry_run import targets
from podling.dry_run.cost import Cost, cost_of
from podling.dry_run.journal import Settings
from podling.dry_run.targets import Target
from podling_cli.fit import command as dry_run
from podling_cli.fit import plan_costs
from podling_cli.fit.findings import Findings
from podling_cli.fit.plan_costs import Workload
from podling_host.base.errors import CommandError
from podling_host.base.plan import AXES, Plan
from podling_host.base.sizes import size_text

_ENOUGH = 2  # plans that fit
_MOST_COMPILED = 4
# The device's runtime keeps some of the memory, and what is free need not be in one piece.
_USABLE = 0.95


def _require_replaceable(path: Path) -> None:
    try:
        if path.exists():
            Plan.load(path)
        elif not path.parent.is_dir():
            raise ValueError(f"{path.parent} is no folder.")
    except (OSError, ValueError) as error:
        raise CommandError(f"fit: the plan cannot go to {path}: {error}") from None


def _probe(command: Sequence[str], settings: Settings, network: bool) -> Workload:
    probing = dataclasses.replace(settings, probes=True)
    with dry_run.dry_run(command, probing, Plan(), network) as (journal, events):
        for event in events:
            if event.pop("kind") == "model":
                return Workload(**event)
        raise CommandError(
            "fit: the script never called a Module on xla for training, so there is nothing to "
            f"plan. The end of its output:\n{dry_run.last_output(journal)}"
        )


def _by_arithmetic(work: Workload, target: Target) -> list[Plan]:
    """Those that may fit, the fastest first, but loops before the rest."""
    plans, room = plan_costs.plans(work, target.devices), _USABLE * target.memory_bytes
    fitting = [it for it in plans if plan_costs.memory_bytes(work, it) <= room]
    rates = target.rates
    return sorted(fitting, key=lambda it: (not it.loop, plan_costs.cost(work, it).seconds(rates)))


def _name(plan: Plan) -> str:
    axes = [f"{name} {size}" for name in AXES if (size := getattr(plan, name)) > 1]
    return f"{' x '.join(axes) or 'one device'}, recompute {plan.recompute}{', loop' * plan.loop}"


def _step_cost(found: Findings, hlo: Path, by_arithmetic: Cost, target: Target) -> Cost:
    texts = [it.read_text(encoding="utf-8") for it in hlo.glob("*.hlo")]
    if texts and not found["estimate"]:
        return sum((cost_of(it, target.rates) for it in texts), Cost())
    # The CPU's program says little of the target's memory traffic.
    collectives = sum(found["step"]["collective_bytes_per_device"].values())
    network = max(by_arithmetic.network, collectives)
    return Cost(found["step"]["flops_per_device"], by_arithmetic.traffic, network)


def _row(plan: Plan, found: Findings, hlo: Path, work: Workload, target: Target) -> dict[str, Any]:
    memory = found["memory"]
    fits = found["fits"] and memory["peak_bytes"] <= _USABLE * target.memory_bytes
    row = {"name": _name(plan), "plan": json.loads(plan.to_json()), "fits": fits}
    row |= {"peak_bytes": memory["peak_bytes"], "estimate": found["estimate"]}
    row["loop_notes"] = found["loop_notes"]
    if not fits:
        return row
    seconds = _step_cost(found, hlo, plan_costs.cost(work, plan), target).seconds(target.rates)
    # As if all temporaries grew with the batch.
    temporaries, parts = max(memory["temporary_bytes"], 1), plan_costs.batch_parts(plan)
    growth = 1 + (_USABLE * target.memory_bytes - memory["peak_bytes"]) / temporaries
    return row | {
        "modelled_seconds": seconds,
        "samples_per_second": work.rows / seconds,
        "tokens_per_second": work.rows * work.length / seconds,
        "largest_batch": int(work.rows * growth) // parts * parts,
    }


def _compile_best(
    work: Workload, target: Target, fit: Callable[..., Findings]
) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    left = _by_arithmetic(work, target)
    while left and len(rows) < _MOST_COMPILED and sum(it["fits"] for it in rows) < _ENOUGH:
        plan = left.pop(0)
        print(f"podling fit: trying {_name(plan)}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix="podling-fit-") as hlo:
            rows.append(_row(plan, fit(plan=plan, hlo=Path(hlo)), Path(hlo), work, target))
        if not rows[-1]["fits"]:
            # The others would exceed their arithmetic by as much. The leanest gets a last chance.
            needs = {it: plan_costs.memory_bytes(work, it) for it in (plan, *left)}
            most = _USABLE * target.memory_bytes - (rows[-1]["peak_bytes"] - needs[plan])
            leaner = sorted((it for it in left if needs[it] < needs[plan]), key=needs.__getitem__)
            left = [it for it in left if needs[it] < min(most, needs[plan])] or leaner[:1]
    return sorted(rows, key=lambda it: it.get("modelled_seconds", float("inf")))


def search(
    command: Sequence[str],
    settings: Settings,
    path: Path,
    price: float | None,
    steps: int | None,
    network: bool,
) -> Findings:
    target = dry_run.parse_target(settings.target, price, steps)
    _require_replaceable(path)
    work = _probe(command, settings, network)
    if not plan_costs.plans(work, target.devices):
        raise CommandError(
            f"fit: no plan splits a batch of {work.rows} over {target.devices} devices. Under SPMD "
            "the script's batch is that of all devices, so make it a multiple of them."
        )
    rows = _compile_best(work, target, partial(dry_run.fit, command, settings, network=network))
    for row in rows:
        if row["fits"] and price is not None and steps is not None:
            row["cost"] = row["modelled_seconds"] * steps / 3600 * target.chips * price
    found = {"target": target.name, "limit_bytes": target.memory_bytes, "batch": work.rows}
    found |= {"plans": rows, "fits": any(it["fits"] for it in rows)}
    if not found["fits"]:
        larger = (it.name for it in targets.larger_than(target) if _by_arithmetic(work, it))
        return found | {"smallest_target": next(larger, None)}
    Plan.from_json(json.dumps(rows[0]["plan"]), str(path)).save(path)
    return found | {"file": str(path)}


def _lines(found: Findings) -> Iterator[str]:
    if found["plans"]:
        width = max(len(it["name"]) for it in found["plans"])
        yield f"{'Plan':{width}}    A device        Step  Samples/s    Tokens/s  Batch up to  Cost"
    for it in found["plans"]:
        start = f"{it['name']:{width}}  {size_text(it['peak_bytes']):>10}"
        if not it["fits"]:
            yield f"{start}  does not fit"
            continue
        yield (
            f"{start}  {it['modelled_seconds'] * 1e3:7.4g} ms  {it['samples_per_second']:9.4g}  "
            f"{it['tokens_per_second']:10.4g}  {it['largest_batch']:11,}  "
            + (f"{it['cost']:,.2f}" if "cost" in it else "-")
        )
    yield from dict.fromkeys(note for it in found["plans"] for note in it["loop_notes"])
    if any(it["estimate"] for it in found["plans"]):
        yield "The memory is an estimate from XLA's CPU compiler."
    if found["fits"]:
        yield "Times are modelled at the chip's peak rates, and the largest batch is extrapolated."
        yield f"The first plan is in {found['file']}. Pass it to podling run --plan."
    elif larger := found["smallest_target"]:
        yield f"No plan fits on {found['target']}. By arithmetic, one does on {larger}."
    else:
        yield f"No plan fits on {found['target']}, or with this batch on any larger of its kind."


def render(found: Findings) -> str:
    return "\n".join(_lines(found))
