"""An explanation as one web page, which runs no script and loads nothing."""

import math
from collections.abc import Iterable
from html import escape
from typing import Any

from podling_host.base.sizes import size_text
from podling_host.explain.breakdown import PARTS
from podling_host.explain.text import duration, headline

_MOST_BARS = 150
_MOST_ROWS = 200
_STYLE = """
:root { color-scheme: light dark; --rule: #8883 }
body { font: 14px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 1.5rem auto; padding: 0 1rem;
  background: #8881 }
h1 { font-size: 1.5rem; margin: 0 } h2 { font-size: 1rem; margin: 0 0 .4rem }
section { background: Canvas; border: 1px solid var(--rule); border-radius: 8px; margin: .8rem 0;
  padding: .8rem 1rem; overflow-x: auto }
p { margin: .2rem 0 } small, th, .cost { opacity: .7 } .cost { float: right; margin-left: 1em }
ol { margin: 0; padding-left: 1.5em } li + li { margin-top: .6rem }
code { background: #8882; padding: .1em .3em; border-radius: 3px }
td, li { overflow-wrap: break-word }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { text-align: left; padding: .2rem .8rem .2rem 0 } td { border-top: 1px solid var(--rule) }
th { font-size: .85em; font-weight: 400 }
.steps { display: flex; gap: 1px; height: 8rem; border-bottom: 1px solid var(--rule) }
.steps div { flex: 1; max-width: 3rem; display: flex; flex-direction: column-reverse }
.steps i { flex: none }
.legend i { display: inline-block; width: .8em; height: .8em; margin-right: .3em }
.legend span { margin-right: 1.2em; white-space: nowrap }
.input { background: #e69f00 } .recording { background: #56b4e9 }
.compiling { background: #d55e00 } .device { background: #009e73 }
.shards { display: flex; flex-wrap: wrap; gap: 2px }
.shards b { min-width: 2em; text-align: center; border-radius: 3px;
  font-weight: 400; color: #000; background: #ccc }
"""


def _section(title: str, content: str) -> str:
    return f"<section><h2>{title}</h2>{content}</section>"


def _table(title: str, heads: list[str], rows: list[list[str]], note: str = "") -> str:
    """The cells are HTML."""
    if not rows:
        return ""
    note += f" The first {_MOST_ROWS} of {len(rows)}." if len(rows) > _MOST_ROWS else ""
    head = "".join(f"<th>{it}</th>" for it in heads)
    body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows[:_MOST_ROWS])
    below = f"<p><small>{note}</small></p>" if note else ""
    return _section(title, f"<table><tr>{head}</tr>{body}</table>{below}")


def _texts(*cells: object) -> list[str]:
    return [escape(str(cell)) for cell in cells]


def _findings(findings: list[dict[str, Any]]) -> str:
    items = "".join(
        f"<li><span class='cost'>{duration(it['seconds']) if it['seconds'] else ''}</span>"
        f"<code>{escape(it['line'])}</code> <b>{escape(it['what'])}</b>"
        + "".join(f"<br>called from <code>{escape(line)}</code>" for line in it["callers"][:1])
        + f"<br>{escape(it['remedy'])}</li>"
        for it in findings
    )
    nothing = "<p>Nothing found that needs changing.</p>"
    return _section("What to do first", f"<ol>{items}</ol>" if items else nothing)


def _bar(first: int, steps: list[dict[str, float]], tallest: float) -> str:
    means = {part: sum(step[part] for step in steps) / len(steps) for part in PARTS}
    total = sum(means.values()) or 1
    # Compiles take a thousand times as long as the steps that follow.
    height = 100 * math.sqrt(min(total / tallest, 1))
    parts = "".join(
        f'<i class="{part}" style="height:{height * it / total:.2f}%"></i>'
        for part, it in means.items()
    )
    times = ", ".join(f"{part} {duration(it)}" for part, it in means.items())
    return f'<div title="step {first + 1}: {times}">{parts}</div>'


def _timeline(facts: dict[str, Any]) -> str:
    steps = facts["steps"]
    each = math.ceil(len(steps) / _MOST_BARS)
    groups = {first: steps[first : first + each] for first in range(0, len(steps), each)}
    tallest = max(sum(sum(it.values()) for it in group) / len(group) for group in groups.values())
    bars = "".join(_bar(first, group, tallest or 1) for first, group in groups.items())
    legend = " ".join(
        f'<span><i class="{part}"></i>{part} {duration(it)}</span>'
        for part, it in facts["seconds"].items()
    )
    meaning = "one step" if each == 1 else f"the mean of {each} steps"
    return _section(
        "Steps",
        f'<p class="legend">{legend}</p><div class="steps">{bars}</div><p><small>'
        f"Each bar is {meaning}. Its height is the square root of its time; the tallest took "
        f"{duration(tallest)}.</small></p>",
    )


def _shards(shards: Iterable[int], count: int) -> str:
    if count == 1:
        return '<div class="shards">' + "".join("<b>all</b>" for _ in shards) + "</div>"
    cells = (f'<b style="background:hsl({360 * it // count} 65% 75%)">{it}</b>' for it in shards)
    return f'<div class="shards">{"".join(cells)}</div>'


def _details(facts: dict[str, Any]) -> list[str]:
    def reason(program: dict[str, Any]) -> str:
        prefix = "warming up: " if program["kind"] == "warm-up" else ""
        return prefix + (program["change"] or f"new, cut at {program['cut_at']}")

    programs = [
        _texts(it["step"], it["ops"], duration(it["seconds"]), reason(it))
        for it in facts["programs"]
    ]
    waits = [
        _texts(it["line"], it.get("op", "read"), it["count"], duration(it["seconds"]))
        for it in sorted(facts["reads"] + facts["fallbacks"], key=lambda it: -it["seconds"])
    ]
    weights = [
        [
            *_texts(it["name"], "".join(it["lines"][:1]), it["shape"]),
            size_text(it["bytes"] // it["shard_count"]),
            _shards(it["shard_of_device"], it["shard_count"]),
        ]
        for it in facts["weights"]
    ]
    return [
        _table("Compiles", ["Step", "Ops", "Time", "What changed"], programs),
        _table("Host reads, and ops on the CPU", ["Line", "What", "Count", "Time"], waits),
        _table(
            "Sharding",
            ["Weight", "Made at", "Shape", "On a device", "The shard of each device"],
            weights,
            "As the weights were marked at the first step, largest first.",
        ),
    ]


def render(facts: dict[str, Any]) -> str:
    parts = (
        [_findings(facts["findings"]), _timeline(facts), *_details(facts)] if facts["steps"] else []
    )
    policy = "default-src 'none'; style-src 'unsafe-inline'"
    return (
        f'<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" '
        f'content="width=device-width"><meta http-equiv="Content-Security-Policy" '
        f'content="{policy}"><title>podling explain</title><style>{_STYLE}</style>'
        f"<h1>podling explain</h1><p>{escape(headline(facts))}</p>{''.join(parts)}</html>\n"
    )
