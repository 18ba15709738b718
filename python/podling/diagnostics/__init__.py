"""What a running job can tell of itself: recompiles, time, profiles and saved programs."""

import sys

from podling.diagnostics import compile_warnings, debugging, saved_programs, scopes
from podling.job import compiles
from podling.runtime import metrics, steps
from podling_host.base.environment import flag, variable


def save_metrics(metrics_file: str | None = None) -> None:
    """Append the metrics report to a file, by default XLA_METRICS_FILE, or to STDOUT or STDERR."""
    if path := metrics_file or variable("XLA_METRICS_FILE"):
        step = metrics.counter_value("MarkStep") or 0
        text = f"[MetricsData; step={step}]\n{metrics.metrics_report()}"
        if path in ("STDOUT", "STDERR"):
            print(text, file=getattr(sys, path.lower()))
        else:
            saved_programs.append(path, text)


def install() -> None:
    compiles.observers += [
        compile_warnings.report_long_compile,
        compile_warnings.warn_of_recompiles,
        saved_programs.save,
    ]
    follow_variables()


def follow_variables() -> None:
    """At import, and again when the runtime starts: frameworks set them in between."""
    debugging.start_if_asked()
    if variable("XLA_METRICS_FILE") and save_metrics not in steps.sync_observers:
        steps.sync_observers.append(save_metrics)
    if flag("XLA_HLO_DEBUG") or flag("XLA_IR_DEBUG"):
        scopes.name_modules("XLA_HLO_DEBUG")
