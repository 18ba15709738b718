"""Time recording a training step and printing its program, for a network and one ten times as deep.

XLA's own compile is left out. Each round has a new width, so that nothing is remembered of it.
"""

import gc
import os
import time
from statistics import median

import torch
from torch import nn

import torch_xla
from torch_xla.debug import metrics

DEPTHS, ROUNDS, TARGET = (20, 200), 5, 11


def seconds(depth: int, width: int) -> float:
    layers = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    model = nn.Sequential(*layers).to("xla")
    optimizer = torch.optim.SGD(model.parameters())
    x = torch.ones(2, width).to("xla")
    times = []
    for _ in range(3):  # the first works out each op, once for all layers
        gc.collect()
        start = time.perf_counter()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
        if len(times) == 1:
            metrics.clear_all()
        torch_xla.sync(wait=True)
    emitting = metrics.metric_data("EmitTime")
    assert emitting
    return min(times[1:]) + emitting[1] / emitting[0] / 1e9


def main() -> None:
    os.environ.update(XLA_FLAGS="--xla_backend_optimization_level=0", PODLING_CACHE_MB="0")
    rounds = [[seconds(depth, 8 + i) for depth in DEPTHS] for i in range(ROUNDS)]
    shallow, deep = (median(times) for times in zip(*rounds, strict=True))
    verdict = "holds" if deep <= TARGET * shallow else "MISSED"
    print(f"Recording and emitting {DEPTHS} layers: {shallow * 1e3:.1f} and {deep * 1e3:.1f} ms")
    print(f"At most {TARGET} times as long: {verdict} at {deep / shallow:.1f}")


if __name__ == "__main__":
    main()
