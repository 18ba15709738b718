"""The ratios that Podling aims for, and whether they hold."""

from dataclasses import dataclass
from statistics import median

from findings import FIRST, HOST, MEASURES, MEMORY, STEP, Results, markdown
from measure import Measurement

SECOND = "Second start (s)"


@dataclass(frozen=True)
class Target:
    measure: str
    ours: str
    theirs: str
    limit: float
    workloads: tuple[str, ...] = ()  # all

    def cell(self, workload: str, measured: dict[str, Measurement]) -> str:
        applies = not self.workloads or workload in self.workloads
        if not applies or not {self.ours, self.theirs} <= measured.keys():
            return ""
        ours, theirs = measured[self.ours], measured[self.theirs]
        if self.measure == SECOND:
            ratio = median(ours.second_start) / MEASURES[FIRST](theirs)
        else:
            ratio = MEASURES[self.measure](ours) / MEASURES[self.measure](theirs)
        text = f"{ratio:.3f}" if ratio < 0.1 else f"{ratio:.2f}"
        return text if ratio <= self.limit else f"**{text}**"


TARGETS = [
    Target(HOST, "podling", "torch-xla", 1 / 5),
    Target(HOST, "podling-capture", "torch-xla", 1 / 30),
    Target(HOST, "podling-capture", "jax", 2),
    Target(STEP, "podling", "torch-xla", 1),
    Target(STEP, "podling", "torch-xla-openxla", 1),
    Target(STEP, "podling", "torchax", 1),
    Target(STEP, "podling", "jax", 1.05),
    Target(STEP, "podling-capture", "torchax", 1),
    Target(STEP, "podling-capture", "jax", 1.05),
    Target(STEP, "podling", "cpu", 1, ("transformer", "mlp", "resnet", "resnet50", "bert")),
    Target(FIRST, "podling", "torch-xla", 1),
    Target(SECOND, "podling", "podling", 1 / 4),
    Target(MEMORY, "podling", "torch-xla", 1),
]


def table(results: Results) -> str:
    """A ratio that misses its target is in bold."""
    rows = [["Measure", "Ratio", "At most", *results]]
    for target in TARGETS:
        cells = [target.cell(*entry) for entry in results.items()]
        theirs = "its first start" if target.measure == SECOND else target.theirs
        name = target.measure.partition(" (")[0]
        if any(cells):
            rows.append([name, f"{target.ours} / {theirs}", f"{target.limit:.3g}", *cells])
    return markdown(rows)
