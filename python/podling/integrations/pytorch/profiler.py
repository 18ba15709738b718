"""Adds the device's timeline to the traces that torch.profiler exports, which has no hook."""

import gzip
import itertools
import json
import os
import warnings
from collections.abc import Callable
from typing import Any

from podling.diagnostics import captures
from podling.integrations.import_hooks import patch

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
        warnings.warn(f"{path} lacks the xla timeline, which needs .json or .json.gz", stacklevel=4)
        return
    base = trace.get("baseTimeNanoseconds", 0) // 1000
    trace["traceEvents"] += [row | {"ts": row["ts"] - base} if "ts" in row else row for row in rows]
    with opener(path, "wt") as file:
        json.dump(trace, file)
    if any(part["device"] for part in parts):
        captures.save(parts, os.path.dirname(os.path.abspath(path)))


@patch("torch.profiler.profiler", "_KinetoProfile.start_trace")
def _start(original: Callable[[Any], None], profile: Any) -> None:
    original(profile)
    profile._xla_capture = captures.Capture(f"torch/{next(_numbers)}")


@patch("torch.profiler.profiler", "_KinetoProfile.stop_trace")
def _stop(original: Callable[[Any], None], profile: Any) -> None:
    original(profile)
    if capture := vars(profile).pop("_xla_capture", None):
        profile._xla_parts = capture.finish(gathers=True)


@patch("torch.profiler.profiler", "_KinetoProfile.export_chrome_trace")
def _export(original: Any, profile: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(profile, path, *args, **kwargs)
    _add(getattr(profile, "_xla_parts", []), os.fspath(path))
    return result
