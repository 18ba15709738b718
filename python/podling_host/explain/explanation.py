"""The result of `podling explain` and `podling.explain()`."""

from dataclasses import asdict
from typing import Any

from podling_host.explain import findings, page, text
from podling_host.explain.breakdown import TimeBreakdown


def _ranked(breakdown: TimeBreakdown, kind: str) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [
        {
            "line": next(iter(waits[0].event["lines"]), "an unknown line"),
            **({"op": waits[0].event["detail"]} if kind == "fallback" else {}),
            "count": len(waits),
            "splits": sum(findings.splits_step(wait, breakdown) for wait in waits),
            "seconds": sum(wait.seconds - wait.compiling for wait in waits),
        }
        for waits in findings.grouped(breakdown, kind)
    ]
    return sorted(rows, key=lambda it: -it["seconds"])


class Explanation:
    """Findings come from all processes, and everything else from the one of the lowest rank."""

    def __init__(self) -> None:
        self.findings: list[findings.Finding] = []
        self._facts: dict[str, Any] | None = None

    def analyse(self, processes: list[dict[str, Any]], status: int = 0) -> "Explanation":
        nothing: dict[str, Any] = {"rank": 0, "is_cut_short": False}
        nothing |= {key: [] for key in ("programs", "weights", "events", "samples")}
        processes = sorted(processes, key=lambda it: it["rank"]) or [nothing]
        breakdowns = [TimeBreakdown(process["events"], process["samples"]) for process in processes]
        found = [
            it for pair in zip(processes, breakdowns, strict=True) for it in findings.find(*pair)
        ]
        costliest = {(it.kind, it.line): it for it in sorted(found, key=lambda it: it.seconds)}
        self.findings = sorted(costliest.values(), key=lambda it: -it.seconds)
        first, own = processes[0], breakdowns[0]
        ran = "ran" if own.step_count else "no optimizer" if own.steps else "no steps"
        self._facts = {
            "version": 1,
            "outcome": "failed" if status else ran,
            "status": status,
            "processes": len(processes),
            "is_cut_short": first["is_cut_short"],
            "optimizer_steps": own.step_count,
            "findings": [asdict(finding) for finding in self.findings],
            "seconds": own.totals(),
            "steps": own.steps,
            "programs": [
                program | {"seconds": own.compile_seconds.get(program["number"], 0)}
                for program in first["programs"]
            ],
            "reads": _ranked(own, "read"),
            "fallbacks": _ranked(own, "fallback"),
            "weights": sorted(first["weights"], key=lambda it: -it["bytes"]),
        }
        return self

    def as_dict(self) -> dict[str, Any]:
        if self._facts is None:
            raise RuntimeError("explain: there is no result before the end of the `with` block.")
        return self._facts

    def as_html(self) -> str:
        return page.render(self.as_dict())

    def __str__(self) -> str:
        return text.render(self.as_dict())
