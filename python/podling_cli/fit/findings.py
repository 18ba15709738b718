"""What the journal of a dry run shows, in the form that `podling fit --json` prints."""

import collections
import errno
import os
from typing import Any

from podling.dry_run.journal import Event
from podling.dry_run.targets import Target
from podling_host.base.errors import CommandError

Findings = dict[str, Any]

# The device's runtime keeps some of the memory, and what is free need not be in one piece.
_TIGHT = 0.9
_WHY_IT_ENDED = {
    "compiler": "the compiler failed: {}",
    "endless": "the script ran {} programs, which is as many as a dry run follows.",
    "failed": "the script failed with {}.",
    "saves": "the script would save over 1 GiB of placeholders, in {}. Skip that when "
    "PODLING_DRY_RUN is set.",
}
_SANDBOX_LIMITS = {
    errno.EOVERFLOW: "Without root, a dry run cannot change what belongs to another user or group. "
    "Give the script a new output folder, or start fit under `sg GROUP`.",
    errno.EXDEV: "Without root, a dry run cannot rename an older folder. Use shutil.move.",
    errno.EROFS: "A dry run cannot change every older file. Give the script a new output folder.",
}


def _memory(program: Event, run: Event) -> dict[str, int]:
    parts = {
        "argument_bytes": program["argument_bytes"],
        "new_result_bytes": program["result_bytes"] - program["alias_bytes"] + run["copied_bytes"],
        "temporary_bytes": program["temporary_bytes"],
        "code_bytes": program["code_bytes"],
        "other_bytes": max(run["idle_bytes"], 0),
    }
    return {"peak_bytes": sum(parts.values()), **parts}


class _Record:
    def __init__(self, events: list[Event]) -> None:
        self.of: dict[str, list[Event]] = collections.defaultdict(list)
        # Each program that ran and its memory: before the first step, in step 1, in step 2...
        self.steps: list[list[tuple[Event, dict[str, int]]]] = [[]]
        # A program that was compiled late has a second, fuller event.
        programs = {it["number"]: it for it in events if it["kind"] == "program"}
        self.programs = list(programs.values())
        for event in events:
            self.of[event["kind"]].append(event)
            if event["kind"] == "step":
                self.steps.append([])
            elif event["kind"] == "run":
                program = programs[event["program"]]
                self.steps[-1].append((program, _memory(program, event)))
        self.end = self.of["end"][0]
        self.reads = list(dict.fromkeys(it["where"] for it in self.of["read"]))
        self.skipped = list(dict.fromkeys(it["path"] for it in self.of["skipped"]))

    def typical_step(self) -> int | None:
        """The last that is whole, unless that is the first, which also makes the weights."""
        ran = [number for number, runs in enumerate(self.steps) if number and runs]
        whole = [number for number in ran if 1 < number < len(self.steps) - 1]
        return (whole or ran or [None])[-1]  # type: ignore[list-item]

    def problem(self) -> str | None:
        why = _WHY_IT_ENDED.get(self.end["reason"])
        return why and why.format(self.end["detail"])


def _step(record: _Record, target: Target) -> dict[str, Any] | None:
    number = record.typical_step()
    if number is None or not all(program["compiled"] for program, _ in record.steps[number]):
        return None
    programs, memories = zip(*record.steps[number], strict=True)
    collectives: collections.Counter[str] = collections.Counter()
    for program in programs:
        collectives.update(program["collective_bytes"])
    flops = sum(program["flops"] for program in programs)
    return {
        "number": number,
        "programs": len(programs),
        "memory": max(memories, key=lambda it: it["peak_bytes"]),
        "flops_per_device": flops,
        "collective_bytes_per_device": dict(sorted(collectives.items())),
        "has_loops": any(program["has_loops"] for program in programs),
        "least_seconds": flops / target.rates.flops,
    }


def _notes(record: _Record, found: Findings, target: Target) -> list[str]:
    notes = list(found["loop_notes"])
    if problem := record.problem():
        notes.append(f"The dry run ended early: {problem}")
    if record.end["reason"] == "unsteady":
        notes.append(
            "Every step compiled a new program, so later ones may need more. "
            "`podling explain` shows why."
        )
    elif found["fits"] and len(record.steps) < 3:
        notes.append("Only the first step was seen. Later ones often need more memory.")
    if found["fits"] and (skipped := sum(not it["compiled"] for it in record.programs)):
        notes.append(
            f"To save time, {skipped} large program(s) that run only before step 2 were not "
            "compiled. Their arguments and results are counted, but not their temporaries."
        )
    if planned := sum(it.get("planned", False) for it in record.programs):
        notes.append(
            f"To save time, libtpu was stopped once it had planned the memory of {planned} large "
            "program(s). The size of their code is an estimate; --whole compiles to the end."
        )
    certain = found["memory"]["peak_bytes"] - found["memory"]["temporary_bytes"]
    if found["estimate"] and not found["fits"] and certain <= found["limit_bytes"]:
        notes.append(
            "Only the temporaries are too large, and the CPU's compiler can plan several times "
            f"a {target.hardware}'s. Ask the {target.hardware}'s compiler before you give up: it "
            f"needs: pip install {target.plugin.requirement}"
        )
    if found["devices_used"] < found["devices"]:
        notes.append(
            f"The script uses 1 of the {found['devices']} devices. "
            "Call torch_xla.launch or use_spmd() to use all."
        )
    if found["fits"] and found["memory"]["peak_bytes"] > _TIGHT * found["limit_bytes"]:
        notes.append(f"It is tight: the {target.hardware}'s runtime needs some of the memory too.")
    return notes


def _refuse(record: _Record, output: str, network: bool) -> CommandError:
    if not record.of["start"]:
        never = "never used an xla device. It must import torch_xla and train on 'xla'."
    else:
        never = "never stepped: a step is a call of Optimizer.step() on xla parameters."
    lines = [f"fit: {record.problem() or 'the script ' + never}"]
    if record.end["reason"] == "endless" and len(record.steps) == 1:
        lines.append(f"It {never}")
    if record.reads:
        lines.append(
            f"It had read values that a dry run cannot know, at {', '.join(record.reads[:5])}. If "
            "it refuses NaN, or needs a test to be true, pass --placeholder 1."
        )
    lines += [f"A dry run did not save {path}." for path in record.skipped]
    if record.end["reason"] == "failed":
        lines += [it for code, it in _SANDBOX_LIMITS.items() if os.strerror(code) in output]
        if not network:
            lines.append("It had no network. If it needs one, pass --network.")
    if output and record.end["reason"] in ("failed", "finished"):
        lines += ["The end of its output, in which no value from the device is real:", output]
    return CommandError("\n".join(lines))


def draw(events: list[Event], target: Target, output: str, network: bool = False) -> Findings:
    """Raises if the run gives no answer. The events include one that ends it."""
    record = _Record(events)
    runs = [(number, *run) for number, step in enumerate(record.steps) for run in step]
    if not runs:
        raise _refuse(record, output, network)
    number, program, memory = max(runs, key=lambda run: run[2]["peak_bytes"])
    refusal = next((it["refusal"] for it in record.of["program"] if "refusal" in it), None)
    fits = memory["peak_bytes"] <= target.memory_bytes and not any(
        it["too_large"] for it in record.programs
    )
    # A script that goes on to rename what it saved fails through no fault of its own.
    is_excused = record.end["reason"] == "failed" and bool(record.skipped)
    is_broken = record.end["reason"] in ("compiler", "failed") and not is_excused
    if fits and (is_broken or _step(record, target) is None):
        raise _refuse(record, output, network)

    compiler = record.of["start"][0]["compiler"]
    names = {tuple(shape): name for it in record.of["names"] for shape, name in it["names"]}
    found = {
        "target": target.name,
        "hardware": target.hardware,
        "fits": fits,
        "compiler": compiler,
        "estimate": compiler == "cpu",
        "mode": program["mode"],
        "devices": target.devices,
        "devices_used": 1 if program["mode"] == "independent" else target.devices,
        "limit_bytes": target.memory_bytes,
        "memory": {**memory, "step": number, "compiled": program["compiled"]},
        "refusal": refusal,
        "largest_tensors": [
            it | {"name": names.get(tuple(it["shape"]))} if it["count"] else it
            for it in program["tensors"]
        ],
        "step": _step(record, target),
        "cost": None,
        "unknown_reads": record.reads,
        "skipped_saves": record.skipped,
        "loop_notes": [it["text"] for it in record.of["no loop"]],
    }
    return found | {"notes": _notes(record, found, target)}


def step_programs(events: list[Event], step: int) -> list[int]:
    """The numbers of the programs that ran in a step, in their order."""
    return [program["number"] for program, _ in _Record(events).steps[step]]


def with_cost(found: Findings, target: Target, price: float, steps: int) -> Findings:
    if not (found["fits"] and found["step"]):
        return found
    hours = found["step"]["least_seconds"] * steps / 3600
    cost = {
        "price_per_chip_hour": price,
        "chips": target.chips,
        "steps": steps,
        "least_hours": hours,
    }
    return found | {"cost": cost | {"least": hours * target.chips * price}}
