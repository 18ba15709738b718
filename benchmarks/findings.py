"""What the measurements show: whether the backends agree, and how they compare."""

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

Results = dict[str, dict[str, Measurement]]  # by workload, then by backend

HOST, STEP, FIRST, MEMORY = (
    "Host time (ms)",
    "Step time (ms)",
    "First step (s)",
    "Peak memory (MiB)",
)
MEASURES: dict[str, Callable[[Measurement], float]] = {
    HOST: lambda m: median(m.host) * 1e3,
    STEP: lambda m: median(m.step) * 1e3,
    FIRST: lambda m: median(m.first_step),
    MEMORY: lambda m: m.peak_bytes / 2**20,
}


def problems(measured: dict[str, Measurement]) -> list[str]:
    """Why one workload's times cannot be trusted; empty if they can."""
    found = [
        f"{backend} ran on the CPU: {', '.join(measurement.fallbacks)}"
        for backend, measurement in measured.items()
        if backend.startswith("podling") and measurement.fallbacks
    ]
    if "podling" in measured and measured["podling"].compiles_at_second_start:
        found.append("podling compiled at its second start")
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
    if not math.isclose(ours.second_loss, theirs.second_loss, rel_tol=GRADIENT_TOLERANCE):
        found.append(f"the second loss: {ours.second_loss} against {theirs.second_loss}")
    if ours.gradient_norms and theirs.gradient_norms:  # JAX's steps return none
        error = math.dist(ours.gradient_norms, theirs.gradient_norms)
        size = math.hypot(*theirs.gradient_norms)
        if not error <= GRADIENT_TOLERANCE * size:
            found.append(f"the first gradients: norms {error:.3g} apart, out of {size:.3g}")
    pairs = zip(ours.float64_losses, theirs.float64_losses, strict=False)  # most have none
    for step, (a, b) in enumerate(pairs, 1):
        if not abs(a - b) <= FLOAT64_TOLERANCE:
            found.append(f"the float64 loss of step {step}: {a} against {b}")
            break
    return found


def markdown(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def table(results: Results) -> str:
    backends = list(dict.fromkeys(itertools.chain(*results.values())))
    rows = [["Measure", "Workload", *backends]]
    for (name, value), (workload, measured) in itertools.product(MEASURES.items(), results.items()):
        values = [value(measured[backend]) if backend in measured else None for backend in backends]
        cells = ["" if v is None else f"{v:.0f}" if v >= 100 else f"{v:.3g}" for v in values]
        rows.append([name, workload, *cells])
    return markdown(rows)


def caveats(measured: dict[str, Measurement]) -> list[str]:
    """What a reader should know to judge one workload's times."""
    found = []
    for backend, measurement in measured.items():
        if measurement.late_compiles:
            found.append(f"{backend} compiled {measurement.late_compiles} times while timed")
        if measurement.fallbacks and not backend.startswith("podling"):
            found.append(f"{backend} ran on the CPU: {', '.join(measurement.fallbacks)}")
    return found
