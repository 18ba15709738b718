"""What every job says, unasked: that it keeps compiling, or that a compile takes long."""

import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator

from podling import _engine
from podling.diagnostics import recompiles, remedies
from podling.job import compiles, job

_LONG_COMPILE_SECONDS = 30.0
# More than a few buckets of lengths need.
_RUN_OF_RECOMPILES = 10
_RUN_OF_BUCKETS = 30
# Finding an op's line is slow, so it is done for the last programs of a run, and this many ops.
_LOCATED_OPS = 1 << 15

_history = recompiles.History(knows_lines=False)
_has_warned = False


class RecompileWarning(UserWarning):
    """One line has had many programs compiled that are nearly alike."""


@contextlib.contextmanager
def report_long_compile(recipe: _engine.Recipe) -> Iterator[None]:
    has_ended, start = threading.Event(), time.monotonic()

    def tell() -> None:
        pause = _LONG_COMPILE_SECONDS
        while not has_ended.wait(pause) and not recipe.compiled:
            pause *= 2
            if job.process().local_rank == 0:
                print(
                    f"podling: still compiling the {recipe.op_count:,} ops of "
                    f"{compiles.line_of(recipe.number)}, after {time.monotonic() - start:.0f} s",
                    file=sys.stderr,
                    flush=True,
                )

    threading.Thread(target=tell, name="podling-compiling", daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()


def _warn(program: recompiles.Summary, change: recompiles.Change) -> None:
    hint = "" if change.lines else " `podling explain` finds the line."
    users = f", called from {change.lines[1]}" if change.lines[1:] and not change.is_users else ""
    file, _, line = compiles.line_of(program.recipe.number).rpartition(":")
    warnings.warn_explicit(
        f"this step has been compiled {program.work.programs} times; the last change: "
        f"{change}{users}. {remedies.remedy_for(program)}{hint}",
        RecompileWarning,
        os.path.abspath(file) if file else "<unknown>",
        int(line) if line.isdigit() else 0,
    )


@contextlib.contextmanager
def warn_of_recompiles(recipe: _engine.Recipe) -> Iterator[None]:
    global _has_warned, _history
    yield
    if _has_warned:
        return
    program = _history.add(recipe)
    if program.change is None or recipe.op_count < recompiles.FEWEST_OPS:
        return
    run = _RUN_OF_BUCKETS if program.change.kind == "bucket" else _RUN_OF_RECOMPILES
    if program.work.programs >= run:
        _has_warned, _history = True, recompiles.History(knows_lines=False)
        _engine.locate_next_ops(0)
        _warn(program, program.change)
    elif program.work.programs >= run - 2:
        _engine.locate_next_ops(_LOCATED_OPS)
