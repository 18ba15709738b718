"""The findings of a dry run, for a person."""

from collections.abc import Iterator
from typing import Any

from podling_cli.fit.findings import Findings
from podling_host.base.sizes import size_text

_MOST_LISTED = 5
_MOST_REFUSAL_LINES = 12
_PARTS = {
    "argument_bytes": "arguments: weights, optimizer state, the batch",
    "new_result_bytes": "results that replace no argument",
    "temporary_bytes": "temporaries: activations, gradients",
    "code_bytes": "code",
    "other_bytes": "tensors that this program does not use",
}


def _printable(text: str) -> str:
    return "".join(it if it.isprintable() else repr(it)[1:-1] for it in text)


def _some(names: list[str]) -> str:
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def _flops(count: float) -> str:
    return size_text(count / 1e6, 1000, ("MFLOP", "GFLOP", "TFLOP", "PFLOP"))


def _verdict(found: Findings) -> Iterator[str]:
    memory, is_exact = found["memory"], found["memory"]["compiled"] or found["fits"]
    is_guess = found["estimate"] and is_exact
    verdict = ("Fits" if found["fits"] else "Does not fit") + f" on {found['target']}"
    hardware = found["hardware"]
    if found["refusal"]:
        yield f"{verdict}. The {hardware} compiler refused a program:"
        lines = [line for line in found["refusal"].splitlines() if line.strip()]
        yield from (f"  {line[:160]}" for line in lines[:_MOST_REFUSAL_LINES])
        return
    yield (
        f"{verdict}{', by estimate' * is_guess}: {'' if is_exact else 'at least '}"
        f"{size_text(memory['peak_bytes'])} of {size_text(found['limit_bytes'])} on each device."
    )
    if not is_exact:
        yield "Arguments and results alone are too large, so the program was not compiled."
    elif is_guess:
        yield (
            "This is an estimate from XLA's CPU compiler, whose temporaries differ from a "
            f"{hardware}'s."
        )
    else:
        yield f"The figures are the {hardware} compiler's."


def _tensor(it: dict[str, Any]) -> str:
    size, shard = size_text(it["bytes_per_device"]), list(it["shape_per_device"])
    if not it["count"]:
        return f"{size:>12}  temporary {it['dtype']} {shard}" + f", from {it['name']}" * bool(
            it["name"]
        )
    split = "whole" if shard == list(it["shape"]) else f"split into {shard}"
    like = f", shaped like {it['name']}" if it["name"] else ""
    return f"{size:>12}  {it['count']} x {it['dtype']} {list(it['shape'])}, {split}{like}"


def _step(found: Findings) -> Iterator[str]:
    step, cost = found["step"], found["cost"]
    collectives = [f"{size_text(n)} {op}" for op, n in step["collective_bytes_per_device"].items()]
    caveat = "; any in a loop count once" if collectives and step["has_loops"] else ""
    yield f"Step {step['number']}, on each device"
    yield f"  memory       {size_text(step['memory']['peak_bytes'])}"
    yield f"  arithmetic   {_flops(step['flops_per_device'])}"
    yield f"  collectives  {', '.join(collectives) or 'none'}{caveat}"
    yield f"  time         at least {step['least_seconds'] * 1000:.4g} ms, at the chip's peak rate"
    if cost:
        yield (
            f"  cost         at least {cost['least']:,.2f} for {cost['steps']:,} steps: "
            f"{cost['least_hours']:.3g} hours of {cost['chips']} chip(s) "
            f"at {cost['price_per_chip_hour']:g} a chip-hour"
        )


def _remedy(found: Findings) -> str:
    memory = found["memory"]
    if memory["temporary_bytes"] > memory["peak_bytes"] / 2 or found["refusal"]:
        return "Try a smaller batch with gradient accumulation, or activation checkpointing."
    if found["mode"] != "spmd":
        return "Split the model over several devices with podling.parallelize, or try --search."
    return "Split the tensors that are whole with mark_sharding, or choose a larger target."


def _lines(found: Findings) -> Iterator[str]:
    yield from _verdict(found)
    memory = found["memory"]
    yield ""
    yield (
        f"The peak, in step {memory['step']}" if memory["step"] else "The peak, before step 1 ends"
    )
    yield from (f"{size_text(memory[it]):>12}  {what}" for it, what in _PARTS.items() if memory[it])
    yield from ("", "Its largest tensors, with the size of one on a device")
    yield from map(_tensor, found["largest_tensors"])
    if found["step"]:
        yield from ("", *_step(found))
    remarks = [] if found["fits"] else [_remedy(found)]
    remarks += found["notes"]
    if found["unknown_reads"]:
        remarks.append(
            f"At {_some(found['unknown_reads'])} the script read values that a dry run cannot know."
            " It got placeholders, so it may branch otherwise in a real run."
        )
    if found["skipped_saves"]:
        remarks.append(f"The dry run went on without saving {_some(found['skipped_saves'])}.")
    if remarks:
        yield from ("", *remarks)


def render(found: Findings) -> str:
    return "\n".join(map(_printable, _lines(found)))
