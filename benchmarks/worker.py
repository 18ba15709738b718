"""Runs one workload on one backend, answering each request on stdin with a line of JSON."""

import dataclasses
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import torch

from torch_training import TorchTraining
from workloads import WORKLOADS

WARM_UP_STEPS = 3
FLOAT64_STEPS = 10
# Convolutions in float64 are slow, and the check is as strict on a small batch.
FLOAT64_BATCH_SIZE = 4


def run(training: Any, steps: int) -> float:
    for _ in range(steps - 1):
        training.record()
        training.sync()
    training.record()
    return training.finish()


class Requests:
    """Each public method is a request. All of them return with the device idle."""

    def __init__(self, name: str, backend: str) -> None:
        self._name, self._workload, self._backend = name, WORKLOADS[name], backend
        # Imports take seconds, and are not timed. The first optimizer would import Dynamo.
        importlib.import_module("torch._dynamo")
        if backend in ("jax", "torchax"):
            self._jax = importlib.import_module("jax_training")
        if backend != "jax" and not backend.startswith("cpu"):
            importlib.import_module("torchax" if backend == "torchax" else "torch_xla")

    def first_step(self) -> dict[str, Any]:
        model = self._workload.model(torch.float32)
        start = time.perf_counter()
        if self._backend in ("jax", "torchax"):
            self._training = self._jax.JaxTraining(self._name, self._workload, self._backend, model)
        else:
            self._training = TorchTraining(self._workload, self._backend, model)
        loss = run(self._training, 1)
        return {
            "seconds": time.perf_counter() - start,
            "loss": loss,
            "compiles": self._training.compiles(),
            "gradient_norms": self._training.gradient_norms(),
        }

    def warm_up(self) -> dict[str, Any]:
        second_loss = run(self._training, 1)
        run(self._training, WARM_UP_STEPS - 1)
        self._compiles_when_warm = self._training.compiles()
        return {"second_loss": second_loss}

    def timed_round(self) -> dict[str, Any]:
        steps = self._workload.steps_per_round
        host = []
        for _ in range(steps):
            start = time.perf_counter()
            self._training.record()
            host.append(time.perf_counter() - start)
            self._training.finish()
        start = time.perf_counter()
        run(self._training, steps)
        return {"host": host, "step": (time.perf_counter() - start) / steps}

    def totals(self) -> dict[str, Any]:
        return {
            "version": self._training.version,
            "peak_bytes": peak_resident_bytes(),
            "late_compiles": self._training.compiles() - self._compiles_when_warm,
            "fallbacks": self._training.fallbacks(),
        }

    def train_in_float64(self) -> dict[str, Any]:
        if not self._workload.checks_float64:
            return {}
        size = min(self._workload.batch_size, FLOAT64_BATCH_SIZE)
        small = dataclasses.replace(self._workload, batch_size=size)
        training = TorchTraining(small, self._backend, small.model(torch.float64))
        return {
            "float64_losses": [run(training, 1) for _ in range(FLOAT64_STEPS)],
            "fallbacks": training.fallbacks(),
        }


def peak_resident_bytes() -> int:
    # getrusage would also count the parent's memory, because its maximum survives exec.
    [kibibytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) * 1024


def main(workload: str, backend: str) -> None:
    # Whatever a library prints goes to stderr, away from the replies.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w", buffering=1)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if WORKLOADS[workload].single_threaded:
        torch.set_num_threads(1)
    devices = str(WORKLOADS[workload].devices)
    os.environ.update(CPU_NUM_DEVICES=devices, JAX_NUM_CPU_DEVICES=devices)
    requests = Requests(workload, backend)
    for request in sys.stdin:
        print(json.dumps(getattr(requests, request.strip())()), file=replies)


if __name__ == "__main__":
    main(*sys.argv[1:])
