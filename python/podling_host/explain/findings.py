"""What is worth changing in a job, and how much it costs."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from podling_host.explain.breakdown import TimeBreakdown, Wait
from podling_host.explain.text import counted, duration

# Fewer are a short last batch, an evaluation, accumulated gradients or a sample that is printed.
_REPEATS = 3
_SLOW_INPUT_SECONDS = 0.01
_MIB = 1 << 20
# A smaller cut between two steps is a meter.
_SPLITTING_SHARE = 0.1


@dataclass(frozen=True)
class Finding:
    kind: str  # recompile, read, fallback, input, replicated or kernel
    line: str
    what: str
    remedy: str
    seconds: float
    count: int
    callers: list[str]


def _finding(
    kind: str, lines: list[str], what: str, remedy: str, cost: float, count: int
) -> Finding:
    return Finding(
        kind, lines[0] if lines else "an unknown line", what, remedy, cost, count, lines[1:]
    )


def splits_step(wait: Wait, breakdown: TimeBreakdown) -> bool:
    event, ops = wait.event, sum(cut["amount"] for cut in wait.cuts)
    if event["kind"] != "read":
        return bool(event["kind"] == "fallback")
    if event["in_module"] and ops:
        return True
    is_training = event["detail"] == "grad" and breakdown.step_count > 0
    return is_training and not wait.ends_step and ops > _SPLITTING_SHARE * breakdown.ops_of_a_step()


def grouped(breakdown: TimeBreakdown, kind: str) -> list[list[Wait]]:
    """The waits of one kind by their line, costliest first."""
    groups = collections.defaultdict(list)
    for wait in (it for it in breakdown.waits if it.event["kind"] == kind):
        op = wait.event["detail"] if kind == "fallback" else ""
        groups[op, "".join(wait.event["lines"][:1])].append(wait)
    return sorted(groups.values(), key=lambda waits: -sum(it.seconds for it in waits))


def _recompiles(programs: list[dict[str, Any]], breakdown: TimeBreakdown) -> Iterator[Finding]:
    # The pieces into which reads and fallbacks split a step resemble each other.
    pieces = {n for it in breakdown.waits if splits_step(it, breakdown) for n in it.programs}
    groups = collections.defaultdict(list)
    for program in programs:
        is_piece = program["kind"] in ("branch", "ops", "outputs") and program["number"] in pieces
        if program["kind"] not in ("new", "warm-up") and not is_piece:
            kind = "shape" if program["kind"] in ("bucket", "last batch") else program["kind"]
            groups[kind, "".join(program["lines"][:1])].append(program)
    for (kind, _), group in groups.items():
        # One new shape may compile several programs, of which the first shows the cause.
        causes = [it for it in group if not it["is_inherited"]] or group[:1]
        last, count = causes[-1], len(group)
        # A few buckets of lengths are soon all compiled, and then cost nothing.
        has_settled = max(2 * last["step"], 4 * len(causes)) < breakdown.step_count
        is_own_branch = kind == "branch" and last["is_users"]
        if is_own_branch or (len(causes) >= _REPEATS and not has_settled):
            seconds = sum(breakdown.compile_seconds.get(it["number"], 0) for it in group)
            change = last["change"].removesuffix(f", {''.join(last['lines'][:1])}")
            what = f"{counted(count, 'recompile')}{', the last' * (count > 1)} for: {change}"
            yield _finding("recompile", last["lines"], what, last["remedy"], seconds, count)


def _reads(breakdown: TimeBreakdown) -> Iterator[Finding]:
    for waits in grouped(breakdown, "read"):
        splitting = [it for it in waits if splits_step(it, breakdown)]
        if len(splitting) >= _REPEATS:
            yield _finding(
                "read",
                splitting[0].event["lines"],
                f"a value is read on the host in the middle of a step, {len(splitting)} times",
                "Each read splits the step into programs, and waits for the device. Keep the "
                "value a tensor, or read it after optimizer.step() or in xm.add_step_closure.",
                sum(it.seconds - it.compiling for it in splitting),
                len(splitting),
            )


def _fallbacks(breakdown: TimeBreakdown) -> Iterator[Finding]:
    for waits in grouped(breakdown, "fallback"):
        if len(waits) >= min(_REPEATS, max(len(breakdown.steps), 1)):
            yield _finding(
                "fallback",
                waits[0].event["lines"],
                f"{waits[0].event['detail']} ran on the CPU, {counted(len(waits), 'time')}",
                "Each call splits the step and copies its tensors both ways. Write it with other "
                "ops, or do it in the loader.",
                sum(it.seconds - it.compiling for it in waits),
                len(waits),
            )


def _input(breakdown: TimeBreakdown) -> Iterator[Finding]:
    waited, whole = breakdown.steady("input"), breakdown.steady()
    if waited >= _SLOW_INPUT_SECONDS and 3 * waited >= whole:
        waits = grouped(breakdown, "input")[0]
        yield _finding(
            "input",
            waits[0].event["lines"],
            f"the loop waits for its input, {duration(waited)} of each step's {duration(whole)}",
            "Give the DataLoader more workers, wrap it in MpDeviceLoader, and resize images once "
            "with `podling pack --resize`.",
            sum(it.seconds for it in waits),
            len(breakdown.steps),
        )


def _replicated(weights: list[dict[str, Any]]) -> Iterator[Finding]:
    own = sum(it["bytes"] / it["shard_count"] for it in weights)
    # Where nothing is split, the user has chosen data parallelism.
    least = max(_MIB, own / 20) if any(it["shard_count"] > 1 for it in weights) else 16 * _MIB
    large = [it for it in weights if it["shard_count"] == 1 and it["bytes"] >= least]
    if large:
        largest = max(large, key=lambda it: it["bytes"])
        others = f", and {counted(len(large) - 1, 'more large weight')}" if large[1:] else ""
        yield _finding(
            "replicated",
            largest["lines"],
            f"every device holds all of {largest['name']} {largest['shape']}, "
            f"{largest['bytes'] / _MIB:,.0f} MiB{others}",
            "Its gradient and optimizer state are copied likewise. Split it with mark_sharding, "
            "or use SpmdFullyShardedDataParallel.",
            0,
            len(large),
        )


def _declined_kernels(programs: list[dict[str, Any]]) -> Iterator[Finding]:
    groups = collections.defaultdict(list)
    for it in (it for program in programs for it in program.get("declines", ())):
        groups[it["op"], it["reason"], "".join(it["lines"][:1])].append(it)
    for (op, reason, _), group in groups.items():
        yield _finding(
            "kernel",
            group[0]["lines"],
            f"{op} runs in the portable form and not in the device's kernel: {reason}",
            "The portable form gives the same results, more slowly and in more memory. Change "
            "what the kernel cannot take.",
            0,
            len(group),
        )


def find(observed: dict[str, Any], breakdown: TimeBreakdown) -> list[Finding]:
    return [
        *_recompiles(observed["programs"], breakdown),
        *_reads(breakdown),
        *_fallbacks(breakdown),
        *_input(breakdown),
        *_replicated(observed["weights"]),
        *_declined_kernels(observed["programs"]),
    ]
