"""The tables that compare Podling's compiled steps with JAX's."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

from podling.dry_run.cost import Cost
from podling.dry_run.targets import Rates

# The most that Podling's figure may be, in multiples of JAX's.
LIMITS = {"Time": 1.05, "FLOPs": 1.05, "Memory traffic": 1.15, "Network": 1.15, "Temporaries": 1.15}
_UNITS = {"ms": 1e-3, "TFLOP": 1e12, "GB of traffic": 1e9, "GB of network": 1e9, "GB held": 1e9}


@dataclass(frozen=True)
class Compiled:
    """All the programs of one side's step."""

    cost: Cost
    temporary_bytes: int
    programs: int

    def figures(self, chip: Rates) -> list[float]:
        cost = self.cost
        return [cost.seconds(chip), cost.flops, cost.traffic, cost.network, self.temporary_bytes]


Sides = dict[str, Compiled]


def ratios(sides: Sides, chip: Rates) -> dict[str, float]:
    """Without the measures that are zero on both sides."""
    pairs = zip(LIMITS, sides["podling"].figures(chip), sides["jax"].figures(chip), strict=True)
    return {
        name: ours / theirs if theirs else float("inf")
        for name, ours, theirs in pairs
        if ours or theirs
    }


def misses(sides: Sides, chip: Rates, limited: Container[str]) -> list[str]:
    found = ratios(sides, chip)
    problems = [
        f"{name} is {ratio:.3f} times JAX's, and may be {LIMITS[name]}"
        for name, ratio in found.items()
        if name in limited and ratio > LIMITS[name]
    ]
    # Else a step that had lost its products or its collectives would win.
    for name in ("FLOPs", "Network"):
        if found.get(name, 1) < 0.1:
            problems.append(f"{name} is only {found[name]:.3f} times JAX's: is it the same step?")
    return problems


def markdown(header: Iterable[str], lines: Iterable[Iterable[str]]) -> str:
    header = list(header)
    first, *rest = (f"| {' | '.join(cells)} |" for cells in (header, *lines))
    return "\n".join([first, "|" + "---|" * len(header), *rest])


def ratio_table(results: dict[str, Sides], chip: Rates) -> str:
    def line(row: str, sides: Sides) -> list[str]:
        cells = dict.fromkeys(LIMITS, "")
        for name, ratio in ratios(sides, chip).items():
            cells[name] = f"**{ratio:.2f}**" if ratio > LIMITS[name] else f"{ratio:.2f}"
        return [row, *cells.values(), str(sides["podling"].programs)]

    lines = [line(row, sides) for row, sides in results.items() if len(sides) == 2]
    return markdown(["Row", *LIMITS, "Programs"], lines)


def figure_table(results: dict[str, Sides], chip: Rates) -> str:
    def cells(compiled: Compiled) -> list[str]:
        pairs = zip(compiled.figures(chip), _UNITS.values(), strict=True)
        return [f"{figure / unit:.4g}" for figure, unit in pairs]

    lines = [[row, side, *cells(it)] for row in results for side, it in results[row].items()]
    return markdown(["Row", "Side", *_UNITS], lines)
