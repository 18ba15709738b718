"""Compares a metrics report with earlier ones, which may be PyTorch/XLA's."""

import re
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6}
_MEGABYTES = {f"{it}B": 1000 ** (i - 2) for i, it in enumerate(["", *"KMGTP"])} | {"MiB": 1.048576}


def _quantity(text: str) -> tuple[float, str]:
    """The number, and the suffix that names its unit."""
    parts = re.findall(r"([\d.]+)([A-Za-z]+)", text)
    for suffix, units in (("_sec", _SECONDS), ("_mb", _MEGABYTES)):
        if parts and all(unit in units for _, unit in parts):
            return sum(float(number) * units[unit] for number, unit in parts), suffix
    return float(text), ""


def parse_metrics_report(report: str, dehumanize: bool = True) -> dict[str, Any]:
    """Keys such as `CompileTime__Accumulator_sec` and `MarkStep__Value`. Without `dehumanize`, a
    metric's number comes with its text."""
    found: dict[str, Any] = {}
    for name, lines in re.findall(r"Metric: (\S+)((?:\n +(?!Metric:|Counter:).*)+)", report):
        fields = re.findall(r"(TotalSamples|Accumulator): (\S+)", lines)
        fields += [(f"Percentile_{p}", it) for p, it in re.findall(r"(\d+)%=([^;\s]+)", lines)]
        for field, text in fields:
            number, unit = _quantity(text)
            found[f"{name}__{field}{unit}"] = number if dehumanize else (number, text)
    counters = re.findall(r"Counter: (\S+)\s+Value: (\d+)", report)
    return found | {f"{name}__Value": int(value) for name, value in counters}


def get_data_points_from_metrics_reports(metrics_reports: Sequence[str]) -> dict[str, list[Any]]:
    """For each key, its value in each report, or None."""
    reports = list(map(parse_metrics_report, metrics_reports))
    return {key: [it.get(key) for it in reports] for report in reports for key in report}


def compare_metrics(
    data_points: Mapping[str, Sequence[float | None]],
    metrics_report: str,
    config: Mapping[str, str] | None = None,
) -> str:
    """A line for each new fallback, and for each value that fails `KEY_expression` or else
    `base_expression`. Those are Python, in `v`, `v_mean` and `v_stddev`, and are run."""
    rules = {"base_expression": "v <= v_mean + (v_stddev * 2.0)", **(config or {})}
    lines = []
    for key, value in sorted(parse_metrics_report(metrics_report).items()):
        if earlier := [it for it in data_points.get(key, ()) if it is not None]:
            mean, deviation = statistics.fmean(earlier), statistics.pstdev(earlier)
            rule = rules.get(f"{key}_expression", rules["base_expression"])
            if not eval(rule, {"v": value, "v_mean": mean, "v_stddev": deviation}):
                lines += [f"{key} is {value}, which fails {rule!r} for {mean:g} +- {deviation:g}"]
        elif key.startswith("aten::"):
            lines += [f"{key} is {value}: the op now runs on the CPU"]
    return "".join(f"{line}\n" for line in lines)
