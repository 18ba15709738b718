"""What a running job can tell of itself: recompiles, time, profiles and saved programs."""

from podling import _compiles, _metrics, _steps
from podling._diagnostics import debugging, notices, saved_programs, scopes, torch_profiler
from podling._environment import flag, variable


def _save_metrics() -> None:
    if path := variable("XLA_METRICS_FILE"):
        with open(saved_programs.path_for_process(path), "a", encoding="utf-8") as file:
            step = _metrics.counter_value("MarkStep")
            file.write(f"[MetricsData; step={step}]\n{_metrics.metrics_report()}\n")


def install() -> None:
    _compiles.observers += [notices.of_long_compile, notices.of_recompiles, saved_programs.save]
    torch_profiler.patch()
    follow_variables()


def follow_variables() -> None:
    """At import, and again when the runtime starts: frameworks set them in between."""
    debugging.start_if_asked()
    if variable("XLA_METRICS_FILE") and _save_metrics not in _steps.sync_observers:
        _steps.sync_observers.append(_save_metrics)
    if flag("XLA_HLO_DEBUG") or flag("XLA_IR_DEBUG"):
        scopes.name_modules_for_good()
