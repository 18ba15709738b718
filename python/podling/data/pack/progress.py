"""What `podling pack` tells on standard error while it works."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

from rich import progress
from rich.console import Console

from podling_host.base.sizes import decimal_size

LINE_SECONDS = 10


def log(text: str) -> None:
    print(text.encode(errors="backslashreplace").decode(), file=sys.stderr, flush=True)


@contextlib.contextmanager
def progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, and else a line now and then."""
    console = Console(stderr=True)
    columns = (progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn())
    is_live = console.is_terminal or console.is_jupyter
    bar = progress.Progress(
        *columns, progress.TimeRemainingColumn(), console=console, disable=not is_live
    )
    task, done, shown = bar.add_task("", total=total), 0, time.monotonic()

    def advance(size: int) -> None:
        nonlocal done, shown
        done += size
        bar.advance(task, size)
        if not is_live and time.monotonic() - shown > LINE_SECONDS:
            shown = time.monotonic()
            log(f"{decimal_size(done)} of {decimal_size(total)} ({done / max(1, total):.0%})")

    with bar if is_live else contextlib.nullcontext():
        yield advance
