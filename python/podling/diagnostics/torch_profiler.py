"""Adds the device's timeline to the traces that torch.profiler exports, which has no hook."""

import functools
import gzip
import itertools
import json
import os
import warnings
from typing import Any

from torch.profiler.profiler import _KinetoProfile

from podling.diagnostics import captures

_numbers = itertools.count()


def _add(parts: list[captures.Part], path: str) -> None:
    rows = [row for part in parts for row in part["rows"]]
    if not any("ts" in row for row in rows) or not os.path.isfile(path):
        return
    opener: Any = gzip.open if path.endswith(".gz") else open
    try:
        with opener(path, "rb") as file:
            trace = json.load(file)
    except ValueError:
        warnings.warn(f"{path} lacks the xla timeline, which needs .json or .json.gz", stacklevel=3)
        return
    base = trace.get("baseTimeNanoseconds", 0) // 1000
    trace["traceEvents"] += [row | {"ts": row["ts"] - base} if "ts" in row else row for row in rows]
    with opener(path, "wt") as file:
        json.dump(trace, file)
    if any(part["device"] for part in parts):
        captures.save(parts, os.path.dirname(os.path.abspath(path)))


def patch() -> None:
    kind: Any = _KinetoProfile
    start, stop, export = kind.start_trace, kind.stop_trace, kind.export_chrome_trace

    @functools.wraps(start)
    def start_both(self: Any) -> None:
        start(self)
        self._xla_capture = captures.Capture(f"torch/{next(_numbers)}")

    @functools.wraps(stop)
    def stop_both(self: Any) -> None:
        stop(self)
        if capture := self.__dict__.pop("_xla_capture", None):
            self._xla_parts = capture.finish(gathers=True)

    @functools.wraps(export)
    def export_both(self: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
        result = export(self, path, *args, **kwargs)
        _add(getattr(self, "_xla_parts", []), os.fspath(path))
        return result

    kind.start_trace, kind.stop_trace, kind.export_chrome_trace = start_both, stop_both, export_both
