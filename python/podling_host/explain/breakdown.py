"""Splits the time of the thread that runs the steps."""

import bisect
import collections
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

Event = dict[str, Any]

PARTS = ("input", "recording", "compiling", "device")
WAITS = ("input", "cut", "read", "fallback", "wait")


@dataclass
class Wait:
    """A stretch in which the thread did not record."""

    event: Event
    cuts: list[Event] = field(default_factory=list)
    compiling: float = 0
    programs: list[int] = field(default_factory=list)
    ends_step: bool = False  # whether what it cut holds an optimizer's step

    @property
    def seconds(self) -> float:
        return float(self.event["duration"] / 1e9)

    @property
    def end(self) -> int:
        return int(self.event["start"] + self.event["duration"])


def _sampled_input(samples: list[Event], events: list[Event]) -> Iterator[Event]:
    """Of each sample's interval, what follows the last wait that was timed exactly."""
    waits = sorted((it["start"], it["duration"]) for it in events if it["kind"] in WAITS)
    ends = [0, *itertools.accumulate((start + duration for start, duration in waits), max)]
    for sample in samples:
        start = max(sample["start"], ends[bisect.bisect(waits, (sample["end"], 0))])
        if start < sample["end"]:
            yield sample | {"kind": "input", "start": start, "duration": sample["end"] - start}


class TimeBreakdown:
    def __init__(self, events: list[Event], samples: list[Event]) -> None:
        cuts = collections.Counter(it["thread"] for it in events if it["kind"] == "cut")
        thread = cuts.most_common(1)[0][0] if cuts else None
        own = [it for it in events if it["thread"] == thread]
        own += [*_sampled_input([it for it in samples if it["thread"] == thread], own)]
        own.sort(key=lambda it: (it["start"], -it["duration"]))
        compiles = [it for it in events if it["kind"] == "CompileTime"]
        self.compile_seconds = {it["amount"]: it["duration"] / 1e9 for it in compiles}
        self.waits: list[Wait] = []
        self.step_count = max((int(it["detail"]) for it in own if it["kind"] == "step"), default=0)
        self._gather(own)
        self._charge(compiles)
        self.steps = self._split(own)

    def _gather(self, events: list[Event]) -> None:
        has_stepped = False
        for event in events:
            has_stepped |= event["kind"] == "step"
            if event["kind"] not in WAITS:
                continue
            if not self.waits or event["start"] >= self.waits[-1].end:
                self.waits.append(Wait(event))
            if event["kind"] == "cut":
                self.waits[-1].cuts.append(event)
                self.waits[-1].ends_step |= has_stepped
                has_stepped &= event["detail"] == "peek"  # which leaves the tape as it is

    def _charge(self, compiles: list[Event]) -> None:
        starts = [wait.event["start"] for wait in self.waits]
        for compile in compiles:
            end = compile["start"] + compile["duration"]
            wait = self.waits[max(bisect.bisect(starts, end) - 1, 0)] if starts else None
            if wait and wait.cuts and wait.event["start"] <= end <= wait.end:
                wait.compiling = min(wait.compiling + compile["duration"] / 1e9, wait.seconds)
                wait.programs.append(compile["amount"])

    def _split(self, events: list[Event]) -> list[dict[str, float]]:
        """A step ends with the cut that runs it. With no optimizer, each cut is one."""
        steps: list[dict[str, float]] = []
        end, is_open = events[0]["start"] if events else 0, False
        last_cut = max((i for i, wait in enumerate(self.waits) if wait.cuts), default=-1)
        for index, wait in enumerate(self.waits if last_cut >= 0 else []):
            if not is_open and index <= last_cut:
                steps.append(dict.fromkeys(PARTS, 0.0))
            steps[-1]["recording"] += (wait.event["start"] - end) / 1e9
            steps[-1]["compiling"] += wait.compiling
            part = "input" if wait.event["kind"] == "input" else "device"
            steps[-1][part] += wait.seconds - wait.compiling
            ends = wait.ends_step if self.step_count else bool(wait.cuts)
            end, is_open = wait.end, not ends or any(it["detail"] == "peek" for it in wait.cuts)
        return steps

    def totals(self) -> dict[str, float]:
        return {part: sum(step[part] for step in self.steps) for part in PARTS}

    def ops_of_a_step(self) -> float:
        ops = sum(cut["amount"] for wait in self.waits for cut in wait.cuts)
        return float(ops / max(len(self.steps), 1))

    def steady(self, part: str | None = None) -> float:
        """Seconds in a step that compiles nothing, leaving out the tenth with the most input."""
        steps = sorted((it for it in self.steps if not it["compiling"]), key=lambda it: it["input"])
        steps = steps[: len(steps) * 9 // 10]
        if len(steps) < 2:
            return 0
        return statistics.mean(step[part] if part else sum(step.values()) for step in steps)
