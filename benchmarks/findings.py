"""What the measurements show: whether the backends agree, how they compare, which targets hold."""

import itertools
import math
from collections.abc import Callable
from statistics import median

from measure import Measurement

# Float32 training is chaotic, so it is compared for one step only, and longer runs in float64.
LOSS_TOLERANCE = 1e-5
# One ReLU input that rounds to the other side of zero moves a gradient by far more than a loss.
GRADIENT_TOLERANCE = 1e-3
FLOAT64_TOLERANCE = 1e-8

MEASURES: dict[str, Callable[[Measurement], float]] = {
    "Host time (ms)": lambda m: median(m.host) * 1e3,
    "Step time (ms)": lambda m: median(m.step) * 1e3,
    "Time to first step (s)": lambda m: median(m.first_step),
    "Peak memory (MiB)": lambda m: m.peak_bytes / 2**20,
}

# On the Transformer: a measure, the backend that Podling is held against, and the highest ratio.
TARGETS = [("Host time (ms)", "torch-xla", 1 / 3), ("Step time (ms)", "cpu", 2.0)]


def problems(measured: dict[str, Measurement]) -> list[str]:
    """Why one workload's times cannot be trusted; empty if they can."""
    found = []
    if "podling" in measured and measured["podling"].fallbacks:
        found.append(f"podling ran on the CPU: {', '.join(measured['podling'].fallbacks)}")
    reference = "cpu" if "cpu" in measured else list(measured)[-1]
    for backend, measurement in measured.items():
        if backend != reference:
            found += [
                f"{backend} and {reference} differ in {difference}"
                for difference in differences(measurement, measured[reference])
            ]
    return found


def differences(ours: Measurement, theirs: Measurement) -> list[str]:
    """Each test is written so that NaN fails it."""
    found = []
    if not math.isclose(ours.loss, theirs.loss, rel_tol=LOSS_TOLERANCE):
        found.append(f"the first loss: {ours.loss} against {theirs.loss}")
    error = math.dist(ours.gradient_norms, theirs.gradient_norms)
    size = math.hypot(*theirs.gradient_norms)
    if not error <= GRADIENT_TOLERANCE * size:
        found.append(f"the first gradients: their norms are {error:.3g} apart, out of {size:.3g}")
    pairs = zip(ours.float64_losses, theirs.float64_losses, strict=False)  # torch-xla has none
    for step, (a, b) in enumerate(pairs, 1):
        if not abs(a - b) <= FLOAT64_TOLERANCE:
            found.append(f"the float64 loss of step {step}: {a} against {b}")
            break
    return found


def table(results: dict[str, dict[str, Measurement]]) -> str:
    """Medians for each backend, then the ratio of the first backend to each of the others."""
    first, *others = backends = list(next(iter(results.values())))
    rows = [["Workload", "Measure", *backends, *(f"{first} / {other}" for other in others)]]
    for (workload, measured), (name, value) in itertools.product(results.items(), MEASURES.items()):
        values = [value(measured[backend]) for backend in backends]
        cells = [f"{v:.0f}" if v >= 100 else f"{v:.3g}" for v in values]
        rows.append([workload, name, *cells, *(f"{values[0] / v:.2f}" for v in values[1:])])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def caveats(measured: dict[str, Measurement]) -> list[str]:
    """What a reader should know to judge one workload's times."""
    found = []
    for backend, measurement in measured.items():
        if measurement.late_compiles:
            found.append(f"{backend} compiled {measurement.late_compiles} times while timed")
        if measurement.fallbacks and backend != "podling":
            found.append(f"{backend} ran on the CPU: {', '.join(measurement.fallbacks)}")
    return found


def targets(transformer: dict[str, Measurement]) -> list[str]:
    lines = []
    for name, other, limit in TARGETS:
        verdict = "not measured"
        if {"podling", other} <= transformer.keys():
            ratio = MEASURES[name](transformer["podling"]) / MEASURES[name](transformer[other])
            verdict = f"{'holds' if ratio <= limit else 'MISSED'} at {ratio:.2f}"
        label = name.partition(" (")[0].lower()
        lines.append(f"Transformer {label}, podling / {other} at most {limit:.2f}: {verdict}")
    return lines
