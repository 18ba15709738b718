"""Explains a whole process: for `podling explain`, and for PT_XLA_DEBUG."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from podling.diagnostics import changes
from podling.diagnostics.explaining import Observation
from podling.diagnostics.saved_programs import path_for_process
from podling.job import job, shutdown
from podling_host.base.environment import flag, variable, whole_number
from podling_host.explain.explanation import Explanation
from podling_host.storage import urls

_observation: Observation | None = None


def _say(text: str) -> None:
    if path := variable("PT_XLA_DEBUG_FILE"):
        with open(path_for_process(path), "a", encoding="utf-8") as file:
            print(text, file=file)
    elif job.process().local_rank == 0:
        print(text, file=sys.stderr, flush=True)


class _Commentary:
    """At level 1 it says why each program is compiled, and at 2 also why each runs."""

    def __init__(self, observation: Observation, level: int) -> None:
        self._timeline, self._level, self._told = observation.timeline, level, 0
        observation.on_program, observation.on_step = self.of_program, self.of_runs

    def of_program(self, program: dict[str, Any]) -> None:
        self.of_runs()
        reason = program["change"] or "it is new"
        _say(
            f"podling: compiling program {program['number']}, {program['ops']} ops cut by "
            f"{program['cause']} at {program['cut_at']}: {reason}"
        )

    def of_runs(self) -> None:
        events = self._timeline.read()[self._told :] if self._level >= 2 else []
        self._told += len(events)
        for cut in (event for event in events if event.kind == "cut"):
            line = next(iter(changes.lines_of(cut.stack)), "an unknown line")
            _say(f"podling: running {cut.amount} ops cut by {cut.detail} at {line}")


def start_if_asked() -> None:
    global _observation
    folder = variable("PODLING_EXPLAIN")
    level = whole_number("PT_XLA_DEBUG_LEVEL", int(flag("PT_XLA_DEBUG")))
    if _observation or not (folder or level):
        return
    observation = _observation = Observation()
    commentary = _Commentary(observation, level) if level else None

    def report() -> None:
        if not observation.programs:
            return
        exported = observation.export()
        if folder:
            with urls.atomic_write(Path(folder, f"{os.getpid()}.json")) as file:
                file.write(json.dumps(exported).encode())
        if commentary:
            commentary.of_runs()
            _say(str(Explanation().analyse([exported])))

    observation.start()
    shutdown.at_any_exit(report)
