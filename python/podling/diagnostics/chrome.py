"""A timeline in the Trace Event format, which Perfetto opens."""

from typing import Any

from podling.diagnostics.recompiles import lines_of
from podling.diagnostics.timeline import Event
from podling.job import job
from podling_host.explain.breakdown import WAITS

Row = dict[str, Any]

# Above Linux's process ids, which PyTorch's own events carry. As there, no thread has the id of
# another process.
_FIRST_PROCESS = 1 << 23
_MOST_TRACKS = 1 << 12
# The engine's own threads: the track, the name, and what the amount is.
_ENGINE = {
    "CompileTime": ("compiling", "compile", "program"),
    "ExecuteTime": ("execution", "execute", "program"),
    "TransferToDeviceTime": ("transfers", "upload", "bytes"),
    "TransferFromDeviceTime": ("transfers", "download", "bytes"),
}


def _recording(events: list[Event]) -> list[Event]:
    """What a thread that cuts steps does when it does not wait."""
    threads = {event.thread for event in events if event.kind == "cut"}
    gaps, ends = [], dict[int, int]()
    for event in events:
        if event.thread in threads and event.kind in WAITS:
            end = ends.get(event.thread, events[0].start)
            if event.start > end:
                gaps.append(Event("recording", "", 0, end, event.start - end, event.thread, 0))
            ends[event.thread] = max(end, event.start + event.duration)
    return gaps


def _describe(event: Event) -> tuple[str, str, Row]:
    if event.kind in _ENGINE:
        track, name, amount = _ENGINE[event.kind]
        return track, name, {amount: event.amount}
    if event.kind == "scope":
        return f"scopes of thread {event.thread}", event.detail, {}
    details: Row = {"line": lines[0]} if (lines := lines_of(event.stack)) else {}
    if event.kind == "cut":
        details |= {"cause": event.detail, "ops": event.amount}
    name = f"fallback {event.detail}" if event.kind == "fallback" else event.kind
    return f"thread {event.thread}", name, details


def rows(events: list[Event]) -> list[Row]:
    """Their times are microseconds since the epoch."""
    rank = job.process().rank
    process = _FIRST_PROCESS + rank * _MOST_TRACKS
    name = f"xla: rank {rank} on {job.host_name()}"
    found: list[Row] = [{"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}]
    shown = [it for it in events if it.kind in (*_ENGINE, *WAITS, "scope")]
    shown.sort(key=lambda it: it.start)
    tracks: dict[tuple[str, int], int] = {}
    busy_until: dict[tuple[str, int], int] = {}
    for event in sorted([*shown, *_recording(shown)], key=lambda it: (it.start, -it.duration)):
        (track, name, details), lane = _describe(event), 0
        # A track's events must nest, but two steps can be in flight.
        while event.kind in _ENGINE and busy_until.get((track, lane), 0) > event.start:
            lane += 1
        busy_until[track, lane] = event.start + event.duration
        is_new = (track, lane) not in tracks
        thread = tracks.setdefault((track, lane), process + 1 + len(tracks))
        place = {"pid": process, "tid": thread}
        if is_new:
            found.append({"ph": "M", "name": "thread_name", **place, "args": {"name": track}})
        start, end = event.start // 1000, (event.start + event.duration) // 1000
        times = {"ts": start, "dur": end - start}
        found.append({"ph": "X", "cat": "xla", "name": name, **place, **times, "args": details})
    return found
