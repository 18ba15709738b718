"""The progress lines and TensorBoard summaries of torch_xla's sample programs."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from podling.runtime import metrics, ranks


def now(format: str = "%H:%M:%S") -> str:
    return time.strftime(format)


def _print(kind: str, device: torch.device | str, **fields: Any) -> None:
    known = " ".join(f"{name}={value}" for name, value in fields.items() if value is not None)
    # One write, so that the lines of replicas do not run into each other.
    line = f"| {kind} Device={device}/{ranks.global_ordinal()} {known} Time={now()}\n"
    print(line, end="", flush=True)


def print_training_update(
    device: torch.device | str,
    step: int,
    loss: float | torch.Tensor,
    rate: float,
    global_rate: float,
    epoch: int | None = None,
    summary_writer: Any = None,
) -> None:
    rates = {"Rate": f"{rate:.2f}", "GlobalRate": f"{global_rate:.2f}"}
    _print("Training", device, Epoch=epoch, Step=step, Loss=f"{loss:.5f}", **rates)
    speeds = {"examples/sec": rate, "average_examples/sec": global_rate}
    write_to_summary(summary_writer, step, speeds)


def print_test_update(
    device: torch.device | str,
    accuracy: float | torch.Tensor | None,
    epoch: int | None = None,
    step: int | None = None,
) -> None:
    shown = None if accuracy is None else f"{accuracy:.2f}"
    _print("Test", device, Step=step, Epoch=epoch, Accuracy=shown)


def get_summary_writer(logdir: str | None) -> Any:
    """A TensorBoard writer, or with no folder None, which the other functions accept."""
    if not logdir:
        return None
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError(
            "get_summary_writer: it needs TensorBoard. Run: pip install tensorboard"
        ) from error
    return SummaryWriter(logdir)


def close_summary_writer(summary_writer: Any) -> None:
    if summary_writer is not None:
        summary_writer.close()


def write_to_summary(
    summary_writer: Any,
    global_step: int | None = None,
    dict_to_write: Mapping[str, Any] | None = None,
    write_xla_metrics: bool = False,
) -> None:
    if summary_writer is None:
        return
    scalars = dict(dict_to_write or {})
    if write_xla_metrics:
        for name in metrics.counter_names():
            scalars[f"{name}__Value"] = metrics.counter_value(name)
        for name in metrics.metric_names():
            count, nanoseconds, _ = metrics.metric_data(name) or (0, 0, ())
            scalars[f"{name}__TotalSamples"] = count
            scalars[f"{name}__Accumulator_sec"] = nanoseconds / 1e9
    for name, value in scalars.items():
        summary_writer.add_scalar(name, value, global_step)
