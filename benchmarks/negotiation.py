"""Time the smallest step with a collective, with the replicas' negotiation and without it."""

import time
from statistics import median

import torch

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from podling import _engine

STEPS = 500


def milliseconds() -> float:
    x, times = torch.ones(8, device="xla"), []
    for _ in range(STEPS):
        start = time.perf_counter()
        x = xm.all_reduce("max", x)
        torch_xla.sync(wait=True)
        times.append(time.perf_counter() - start)
    xm.rendezvous("timed")
    return 1e3 * median(times)


def main(_ordinal: int) -> None:
    negotiated = milliseconds()
    _engine.disconnect_replicas()
    plain = milliseconds()
    xm.master_print(
        f"A step on {xr.world_size()} replicas: {negotiated:.2f} ms, and {plain:.2f} ms without "
        f"negotiation, which is {negotiated / plain:.2f} times as long"
    )


if __name__ == "__main__":
    torch_xla.launch(main)
