"""Trains one workload on one backend, answering each request on stdin with a line of JSON."""

import dataclasses
import importlib
import itertools
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from workloads import WORKLOADS, Workload

WARM_UP_STEPS = 3
FLOAT64_STEPS = 10
# Convolutions in float64 are slow, and the check is as strict on a small batch.
FLOAT64_BATCH_SIZE = 4


class Eager:
    device = "cpu"
    version = f"torch {torch.__version__}"

    def sync(self) -> None:
        pass

    def wait(self) -> None:
        pass

    def compiles(self) -> int:
        return 0

    def fallbacks(self) -> list[str]:
        return []


class Xla:
    device = "xla"

    def __init__(self, backend: str) -> None:
        # Both backends answer to this name, so only the version tells which one is installed.
        torch_xla = importlib.import_module("torch_xla")
        if ("podling" in torch_xla.__version__) != (backend == "podling"):
            sys.exit(f"{sys.executable} has torch_xla {torch_xla.__version__}, not {backend}.")
        self.version = f"torch_xla {torch_xla.__version__}, torch {torch.__version__}"
        self.sync = torch_xla.sync
        self.wait = importlib.import_module("torch_xla.core.xla_model").wait_device_ops
        self._metrics = importlib.import_module("torch_xla.debug.metrics")

    def compiles(self) -> int:
        return self._metrics.counter_value("UncachedCompile") or 0

    def fallbacks(self) -> list[str]:
        return sorted(self._metrics.executed_fallback_ops())


class Training:
    def __init__(self, workload: Workload, backend: Eager | Xla, dtype: torch.dtype) -> None:
        self._backend = backend
        self.model = workload.model(dtype).to(backend.device)
        self._optimizer = workload.optimizer(self.model.parameters())
        self._batches = itertools.cycle(
            [(x.to(backend.device), y.to(backend.device)) for x, y in workload.batches(dtype)]
        )

    def record(self) -> None:
        inputs, labels = next(self._batches)
        self._optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self.model(inputs), labels)
        loss.backward()
        self._optimizer.step()
        self._loss = loss.detach()

    def finish(self) -> float:
        """Runs what was recorded, and gives the last loss once the device has nothing to do."""
        self._backend.sync()
        self._backend.wait()
        return self._loss.cpu().item()

    def run(self, steps: int) -> float:
        for _ in range(steps - 1):
            self.record()
            self._backend.sync()
        self.record()
        return self.finish()


class Requests:
    """Each public method is a request. All of them return with the device idle."""

    def __init__(self, workload: Workload, backend: Eager | Xla) -> None:
        self._workload = workload
        self._backend = backend

    def first_step(self) -> dict[str, Any]:
        start = time.perf_counter()
        self._training = Training(self._workload, self._backend, torch.float32)
        loss = self._training.run(1)
        seconds = time.perf_counter() - start
        gradients = [p.grad for p in self._training.model.parameters()]
        norms = [0.0 if g is None else g.cpu().norm().item() for g in gradients]
        return {"seconds": seconds, "loss": loss, "gradient_norms": norms}

    def warm_up(self) -> dict[str, Any]:
        self._training.run(WARM_UP_STEPS)
        self._compiles_when_warm = self._backend.compiles()
        return {}

    def timed_round(self) -> dict[str, Any]:
        steps = self._workload.steps_per_round
        host = []
        for _ in range(steps):
            start = time.perf_counter()
            self._training.record()
            host.append(time.perf_counter() - start)
            self._training.finish()
        start = time.perf_counter()
        self._training.run(steps)
        return {"host": host, "step": (time.perf_counter() - start) / steps}

    def totals(self) -> dict[str, Any]:
        return {
            "version": self._backend.version,
            "peak_bytes": peak_resident_bytes(),
            "late_compiles": self._backend.compiles() - self._compiles_when_warm,
            "fallbacks": self._backend.fallbacks(),
        }

    def train_in_float64(self) -> dict[str, Any]:
        size = min(self._workload.batch_size, FLOAT64_BATCH_SIZE)
        small = dataclasses.replace(self._workload, batch_size=size)
        training = Training(small, self._backend, torch.float64)
        return {
            "float64_losses": [training.run(1) for _ in range(FLOAT64_STEPS)],
            "fallbacks": self._backend.fallbacks(),
        }


def peak_resident_bytes() -> int:
    # getrusage would also count the parent's memory, because its maximum survives exec.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def main(workload: str, backend: str) -> None:
    # Whatever a library prints goes to stderr, away from the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # The first optimizer imports this, which takes seconds and is no backend's doing.
    importlib.import_module("torch._dynamo")
    if WORKLOADS[workload].single_threaded:
        torch.set_num_threads(1)
    requests = Requests(WORKLOADS[workload], Eager() if backend == "cpu" else Xla(backend))
    for request in sys.stdin:
        print(json.dumps(getattr(requests, request.strip())()), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
