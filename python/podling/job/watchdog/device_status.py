"""What this process's devices are doing, as rank 0 is told."""

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from podling import _engine
from podling.job import compiles, stacks, termination


def _uploads(launch: int) -> list[tuple[str, str, int]]:
    return [(it.place, it.what, it.digest) for it in _engine.uploads_of(launch)]


def replica_count() -> int:
    """Of this process."""
    has_replicas = _engine.started() and _engine.mode() == _engine.Mode.REPLICAS
    return len(_engine.local_devices()) if has_replicas else 1


class DeviceStatus:
    def __init__(self) -> None:
        self.has_finished = False
        self._reasons: dict[int, str | None] = {}  # by thread
        self._waits: collections.Counter[int] = collections.Counter()

    @contextlib.contextmanager
    def waiting(self, reason: str | None) -> Iterator[None]:
        thread = threading.get_ident()
        self._reasons[thread] = reason
        self._waits[thread] += 1
        try:
            yield
        finally:
            del self._reasons[thread]

    def _of(self, device: int, agreed: int) -> dict[str, Any]:
        named = (it for it in threading.enumerate() if it.name == f"xla:{device}")
        thread = next(named, threading.main_thread()).ident or 0
        # Read before the count, so that the count of one that has finished is its last.
        reason = None if self.has_finished else self._reasons.get(thread, "")
        status = _engine.device_status(device, agreed) if _engine.started() else None
        asked, refusal, responses = _engine.negotiation_status(device) if status else ("", "", 0)
        if reason is None and termination.has_left():
            doing = "stopped"
        elif reason != "":
            doing = "finished" if reason is None else "host"
        elif asked:
            doing, reason = "peers", asked
        elif compiles.in_progress(device):
            doing = "compiling"
        else:
            doing = "device" if status and status.awaited else "running"
        count, latest = (status.launch_count, status.latest) if status else (0, [])
        return {
            "count": count,
            "latest": [
                (it.collectives, it.with_ancestors, compiles.line_of(it.program), _uploads(number))
                for number, it in enumerate(latest, count - len(latest) + 1)
            ],
            "line": stacks.line(stacks.walk(sys._current_frames().get(thread))),
            "doing": doing,
            "reason": reason or "",
            "waits": self._waits[thread] + responses,
            "refusal": refusal,
        }

    def take(self, agreed: int) -> list[dict[str, Any]]:
        """The fields of a detector.Replica for each."""
        return [self._of(device, agreed) for device in range(replica_count())]
