"""What every job says, unasked: that it keeps compiling, or that a compile takes long."""

import collections
import contextlib
import os
import sys
import threading
import time
import warnings
from collections.abc import Iterator

from podling import _engine
from podling.diagnostics import recompiles
from podling.job import compiles, job

_LONG_COMPILE_SECONDS = 30.0
# More than a few buckets of lengths need.
_RUN_OF_RECOMPILES = 10
_FEWEST_OPS = 8  # one who tries things out compiles many smaller programs

_recent: collections.deque[recompiles.Summary] = collections.deque(maxlen=2 * _RUN_OF_RECOMPILES)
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


def _run_of(recipe: _engine.Recipe) -> list[recompiles.Summary]:
    line = compiles.line_of(recipe.number)
    _recent.append(new := recompiles.Summary(recipe))
    run = [
        it
        for it in list(_recent)
        if it.recipe.device == recipe.device and compiles.line_of(it.recipe.number) == line
    ]
    return (
        [it for it in run if recompiles.closest(new, [it])]
        if len(run) >= _RUN_OF_RECOMPILES
        else []
    )


@contextlib.contextmanager
def warn_of_recompiles(recipe: _engine.Recipe) -> Iterator[None]:
    global _has_warned
    yield
    if _has_warned or recipe.op_count < _FEWEST_OPS or recipe.cause == "eager":
        return
    if len(run := _run_of(recipe)) >= _RUN_OF_RECOMPILES:
        _has_warned = True
        _recent.clear()
        change = recompiles.find(*run[-2:])
        file, _, line = compiles.line_of(recipe.number).rpartition(":")
        warnings.warn_explicit(
            f"this step has been compiled {len(run)} times; the last change: {change}. "
            f"{recompiles.REMEDIES[change.kind]} `podling explain` finds the line.",
            RecompileWarning,
            os.path.abspath(file) if file else "<unknown>",
            int(line) if line.isdigit() else 0,
        )
