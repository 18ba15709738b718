"""What the examples show while and after they train."""

import time
from collections.abc import Callable

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from torch_xla.debug import metrics

# Reading the loss waits for the device, so doing it at every step would leave the device idle.
STEPS_PER_READ = 10


def run_steps(step: Callable[[torch.Tensor], torch.Tensor], batches: torch.Tensor) -> float:
    """Calls `step` on each row of indices, and shows the loss that it returns.

    The result is the samples per second, compiling included.
    """
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
    start = time.perf_counter()
    with Progress(*columns, TimeElapsedColumn()) as progress:
        task = progress.add_task("starting", total=len(batches))
        for number, batch in enumerate(batches, 1):
            loss = step(batch)
            progress.advance(task)
            # The last read also keeps the clock running until the device has finished.
            if number % STEPS_PER_READ == 0 or number == len(batches):
                progress.update(task, description=f"loss {loss.item():.3f}")
        return batches.numel() / (time.perf_counter() - start)


def compile_count(device: torch.device) -> int | None:
    """How many programs XLA has compiled, or None on a device that compiles none."""
    return metrics.counter_value("UncachedCompile") if device.type == "xla" else None
