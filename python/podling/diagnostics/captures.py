"""One stretch of profiling in this process, and gathering those of a job's processes."""

import base64
import json
import time
import warnings
import zlib
from typing import Any

from podling import _engine
from podling.diagnostics import chrome, scopes
from podling.diagnostics.timeline import MOST_EVENTS, Timeline
from podling.job import job
from podling.job.messages import Messages
from podling_host.storage import urls

# JSON: a process's "rows" for the timeline, its "name", and in base64 the plugin's "device" trace.
Part = dict[str, Any]

_SECONDS_FOR_OTHERS = 20


def is_in_job() -> bool:
    return _engine.started() and job.process().count > 1


class Capture:
    """Those of one name, in a job's processes, belong together."""

    def __init__(self, name: str) -> None:
        self._prefix, self._is_shared = f"profile/{name}", is_in_job()
        if self._is_shared:
            job.store().set(f"{self._prefix}/began/{job.process().rank}", "")
        self._traces_device = _engine.started() and _engine.start_device_trace()
        scopes.name_modules(self)
        self._timeline = Timeline()

    def _collect(self, messages: Messages, ranks: list[int]) -> list[Part]:
        arrived = messages.poll(ranks, _SECONDS_FOR_OTHERS)
        for rank in (it for it in ranks if it not in arrived):
            warnings.warn(f"the trace lacks rank {rank}, which is still tracing", stacklevel=1)
        return [json.loads(zlib.decompress(it)) for it in arrived.values()]

    def finish(self, gathers: bool | None = None) -> list[Part]:
        """The parts of all that take part, for one that `gathers`: by default each host's first."""
        events, process = self._timeline.close(), job.process()
        scopes.stop_naming_modules(self)
        if self._timeline.is_full:
            warnings.warn(f"the trace ends after {MOST_EVENTS:,} events", stacklevel=1)
        device = _engine.stop_device_trace() if self._traces_device else b""
        own = {
            "name": f"{job.host_name()}-rank{process.rank}",
            "rows": chrome.rows(events),
            "device": base64.b64encode(device).decode(),
        }
        if not self._is_shared:
            return [own]
        messages = Messages(job.store(), self._prefix)
        messages.put(process.rank, zlib.compress(json.dumps(own).encode()))
        ranks = [
            r for r in range(process.count) if job.store().check([f"{self._prefix}/began/{r}"])
        ]
        if gathers is None:
            gathers = process.rank == next(
                r for r in ranks if r >= process.rank - process.local_rank
            )
        return self._collect(messages, ranks) if gathers else []


def save(parts: list[Part], log_dir: urls.Url) -> None:
    """Where XProf and TensorBoard look. A later trace gets a folder of its own."""
    start = min((row["ts"] for part in parts for row in part["rows"] if "ts" in row), default=None)
    began = time.time() if start is None else start / 1e6
    run = time.strftime("%Y_%m_%d_%H_%M_%S", time.localtime(began)) + f"_{int(began % 1 * 1000):03}"
    folder = urls.join(log_dir, "plugins", "profile", run)
    rows = [row for part in parts for row in part["rows"]]
    urls.write(urls.join(folder, "podling.trace.json"), json.dumps({"traceEvents": rows}).encode())
    for part in (it for it in parts if it["device"]):
        name = "".join(c if c.isalnum() else "-" for c in part["name"])
        urls.write(urls.join(folder, f"{name}.xplane.pb"), base64.b64decode(part["device"]))
