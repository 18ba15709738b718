"""Usually imported as `xp`."""

from podling.diagnostics.profiler_server import start_server, trace, trace_detached
from podling.diagnostics.scopes import StepTrace, Trace, trace_me
from podling.diagnostics.tracing import start_trace, stop_trace

__all__ = [
    "StepTrace",
    "Trace",
    "start_server",
    "start_trace",
    "stop_trace",
    "trace",
    "trace_detached",
    "trace_me",
]
