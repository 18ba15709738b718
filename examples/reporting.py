"""What the examples show while and after they train."""

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

# Reading the loss waits for the device, so doing it at every step would leave the device idle.
STEPS_PER_READ = 10


def progress_bar() -> Progress:
    return Progress(
        TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    )


def compile_count(device: torch.device) -> int | None:
    """How many programs XLA has compiled, or None on a device that compiles none."""
    if device.type != "xla":
        return None
    from torch_xla.debug import metrics

    return metrics.counter_value("UncachedCompile")
