"""Reads the engine's counters and timings, and prints them."""

from collections.abc import Iterable

from podling import _engine

Samples = tuple[tuple[float, float], ...]

_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_SHORT_COUNTERS = ("CachedCompile", "UncachedCompile", "MarkStep")
_OLD_NAMES = {
    "TransferToServerTime": "TransferToDeviceTime",
    "TransferFromServerTime": "TransferFromDeviceTime",
}


def counter_names() -> list[str]:
    return list(_engine.counters())


def counter_value(name: str) -> int | None:
    return _engine.counters().get(name)


def metric_names() -> list[str]:
    return list(_engine.metrics())


def metric_data(name: str) -> tuple[int, float, Samples] | None:
    """The number of samples, their sum in nanoseconds, and the latest (time, value) pairs."""
    if name == "ExecuteReplicatedTime" and _engine.mode() == _engine.Mode.SPMD:
        name = "ExecuteTime"
    metric = _engine.metrics().get(_OLD_NAMES.get(name, name))
    return None if metric is None else (metric.count, metric.sum, tuple(metric.samples))


def executed_fallback_ops() -> list[str]:
    """The ops that have run on the CPU since the counters were cleared."""
    return [name for name in counter_names() if "::" in name]


def clear_all() -> None:
    _engine.clear_counters()
    _engine.clear_metrics()


def _report(counter_names: Iterable[str], metric_names: Iterable[str]) -> str:
    counters, metrics = _engine.counters(), _engine.metrics()
    lines = []
    for name in metric_names:
        if metric := metrics.get(name):
            lines += [f"Metric: {name}", f"  TotalSamples: {metric.count}"]
            lines += [f"  Accumulator: {metric.sum / 1e6:.3f}ms"]
    for name in counter_names:
        if name in counters:
            lines += [f"Counter: {name}", f"  Value: {counters[name]}"]
    return "".join(f"{line}\n" for line in lines)


def metrics_report() -> str:
    return _report(counter_names(), metric_names())


def short_metrics_report(
    counter_names: Iterable[str] | None = None, metric_names: Iterable[str] | None = None
) -> str:
    """The named entries; by default compiles, executions, transfers and fallbacks."""
    return _report(
        counter_names or (*_SHORT_COUNTERS, *executed_fallback_ops()),
        metric_names or _SHORT_METRICS,
    )
