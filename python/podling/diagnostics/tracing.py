"""`start_trace` and `stop_trace`."""

import itertools
import threading

from podling import _engine
from podling.diagnostics import captures
from podling_host.storage import urls

_lock = threading.Lock()
_numbers = itertools.count()
_running: tuple[captures.Capture, urls.Url] | None = None
_threads: set[int] = set()  # replicas that are threads share their process's trace


def start_trace(log_dir: urls.Url) -> None:
    global _running
    _engine.platform()  # starts the runtime, whose devices are to be traced
    with _lock:
        if threading.get_ident() in _threads:
            raise RuntimeError("start_trace: a trace is already running. Call stop_trace first.")
        _running = _running or (captures.Capture(f"trace/{next(_numbers)}"), log_dir)
        _threads.add(threading.get_ident())


def stop_trace() -> None:
    global _running
    with _lock:
        if _running is None:
            raise RuntimeError("stop_trace: no trace is running. Call start_trace first.")
        own = threading.get_ident()
        _threads.remove(own if own in _threads else min(_threads))
        if _threads:
            return
        (capture, log_dir), _running = _running, None
    if parts := capture.finish():
        captures.save(parts, log_dir)
