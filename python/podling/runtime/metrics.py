"""Reads the engine's counters and timings, and prints them."""

from collections.abc import Iterable

from podling import _engine

Samples = tuple[tuple[float, float], ...]

_SHORT_METRICS = ("CompileTime", "ExecuteTime", "TransferToDeviceTime", "TransferFromDeviceTime")
_PERCENTILES = (1, 5, 10, 20, 50, 80, 90, 95, 99)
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


def _describe(name: str, metric: _engine.Metric) -> list[str]:
    def show(value: float) -> str:
        if name.endswith("Time"):
            return f"{value / 1e6:.3f}ms"
        return f"{value / 2**20:.3f}MiB" if name.endswith("Data") else f"{value:.2f}"

    lines = [f"TotalSamples: {metric.count}", f"Accumulator: {show(metric.sum)}"]
    samples = metric.samples
    values = sorted(value for _, value in samples)
    if seconds := samples[-1][0] - samples[0][0]:
        lines += [f"ValueRate: {show(sum(values) / seconds)} / second"]
        lines += [f"Rate: {len(values) / seconds:.3f} / second"]
    shares = (f"{share}%={show(values[len(values) * share // 100])}" for share in _PERCENTILES)
    lines += [f"Percentiles: {'; '.join(shares)}"]
    return [f"Metric: {name}", *(f"  {line}" for line in lines)]


def _report(counter_names: Iterable[str], metric_names: Iterable[str]) -> str:
    counters, metrics = _engine.counters(), _engine.metrics()
    lines = []
    for name in metric_names:
        if metric := metrics.get(name):
            lines += _describe(name, metric)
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
