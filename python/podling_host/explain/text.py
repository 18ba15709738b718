"""An explanation for the terminal."""

import textwrap
from typing import Any

_MOST_ROWS = 8


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:,.1f} s"
    return f"{seconds * 1000:.{int(0 < seconds < 0.01)}f} ms"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def headline(facts: dict[str, Any]) -> str:
    steps, programs = facts["optimizer_steps"], len(facts["programs"])
    done = f"{counted(steps, 'optimizer step')} and {counted(programs, 'program')} in "
    done += duration(sum(facts["seconds"].values()))
    done += ", after which nothing more was observed." if facts["is_cut_short"] else "."
    if facts["outcome"] == "failed":
        before = f"Until then: {done}" if programs else "It has reported no step."
        return f"The command failed with status {facts['status']}. {before}"
    if facts["outcome"] == "no steps":
        return (
            "The job never ran a step on an xla device. Does it import torch_xla, and move the "
            'model to "xla"?'
        )
    if facts["outcome"] == "no optimizer":
        return f"{done} The job never called Optimizer.step(), so each cut counts as a step."
    return done


def _section(title: str, rows: list[str]) -> list[str]:
    more = [f"and {len(rows) - _MOST_ROWS} more"] if len(rows) > _MOST_ROWS else []
    return ["", title, *(f"  {row}" for row in rows[:_MOST_ROWS] + more)] if rows else []


def _finding(place: int, finding: dict[str, Any]) -> list[str]:
    cost = f" ({duration(finding['seconds'])})" if finding["seconds"] else ""
    callers = [f"called from {', '.join(finding['callers'][:3])}"] if finding["callers"] else []
    below = [*callers, *textwrap.wrap(finding["remedy"], 90)]
    return [
        f"  {place}. {finding['line']}: {finding['what']}{cost}",
        *(f"     {it}" for it in below),
    ]


def render(facts: dict[str, Any]) -> str:
    lines = [headline(facts)]
    if not facts["steps"]:
        return lines[0]
    lines += ["", "What to do first" if facts["findings"] else "Nothing found that needs changing."]
    for place, finding in enumerate(facts["findings"], 1):
        lines += _finding(place, finding)
    total = sum(facts["seconds"].values()) or 1
    lines += _section(
        "Time",
        [f"{part:10}{duration(it):>10}{it / total:6.0%}" for part, it in facts["seconds"].items()],
    )
    lines += _section(
        "Recompiles",
        [
            f"step {it['step']}{', warming up' * (it['kind'] == 'warm-up')}: {it['change']}"
            for it in facts["programs"]
            if it["kind"] != "new" and not it["is_inherited"]
        ],
    )
    for title, key in (("Host reads", "reads"), ("Ops on the CPU", "fallbacks")):
        rows = [
            f"{duration(it['seconds']):>8} {it['count']:6} x  {it['line']} {it.get('op', '')}"
            for it in facts[key]
        ]
        lines += _section(title, [row.rstrip() for row in rows])
    # A file's name may hold anything, and a terminal obeys control characters.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)
