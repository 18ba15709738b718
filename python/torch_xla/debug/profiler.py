"""Usually imported as `xp`."""

from podling._diagnostics.scopes import StepTrace, Trace, trace_me
from podling._diagnostics.serving import start_server, trace, trace_detached
from podling._diagnostics.tracing import start_trace, stop_trace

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
