"""Explains a whole process: for `podling explain`, and for PT_XLA_DEBUG."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from podling.diagnostics import recompiles, saved_programs
from podling.diagnostics.observer import Observer
from podling.job import job, shutdown
from podling_host.base import atomic
from podling_host.base.environment import flag, variable, whole_number
from podling_host.explain.explanation import Explanation

_observer: Observer | None = None


def _write(text: str) -> None:
    if path := variable("PT_XLA_DEBUG_FILE"):
        saved_programs.append(path, text)
    elif job.process().local_rank == 0:
        print(text, file=sys.stderr, flush=True)


class _DebugLog:
    """At level 1 it says why each program is compiled, and at 2 also why each runs."""

    def __init__(self, observer: Observer, level: int) -> None:
        self._timeline, self._level, self._told = observer.timeline, level, 0
        observer.on_program, observer.on_step = self.log_compile, self.log_runs

    def log_compile(self, program: dict[str, Any]) -> None:
        self.log_runs()
        reason = program["change"] or "it is new"
        _write(
            f"podling: compiling program {program['number']}, {program['ops']} ops cut by "
            f"{program['cause']} at {program['cut_at']}: {reason}"
        )

    def log_runs(self) -> None:
        events = self._timeline.read()[self._told :] if self._level >= 2 else []
        self._told += len(events)
        for cut in (event for event in events if event.kind == "cut"):
            line = next(iter(recompiles.lines_of(cut.stack)), "an unknown line")
            _write(f"podling: running {cut.amount} ops cut by {cut.detail} at {line}")


def start_if_asked() -> None:
    global _observer
    folder = variable("PODLING_EXPLAIN")
    level = whole_number("PT_XLA_DEBUG_LEVEL", int(flag("PT_XLA_DEBUG")))
    if _observer or not (folder or level):
        return
    observer = _observer = Observer()
    log = _DebugLog(observer, level) if level else None

    def report() -> None:
        if not observer.programs:
            return
        exported = observer.export()
        if folder:
            with atomic.write(Path(folder, f"{os.getpid()}.json")) as file:
                file.write(json.dumps(exported).encode())
        if log:
            log.log_runs()
            _write(str(Explanation().analyse([exported])))

    shutdown.at_any_exit(report)
