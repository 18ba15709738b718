"""A workload as a PyTorch loop: on the CPU, on Podling or on torch-xla."""

import importlib
import itertools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from workloads import Workload

COMPILERS = {
    "podling-openxla": "openxla",
    "torch-xla-openxla": "openxla",
    "cpu-compiled": "inductor",
}


def xla(module: str = "") -> Any:
    return importlib.import_module(f"torch_xla{module}")


class TorchTraining:
    def __init__(self, workload: Workload, backend: str, model: torch.nn.Module) -> None:
        self._on_xla = not backend.startswith("cpu")
        self.version = f"torch {torch.__version__}"
        if self._on_xla:
            # Both answer to this name, so only the version tells which one is installed.
            if ("podling" in xla().__version__) != backend.startswith("podling"):
                sys.exit(f"{sys.executable} has torch_xla {xla().__version__}, not {backend}.")
            self.version = f"torch_xla {xla().__version__}, {self.version}"
        is_sharded = self._on_xla and workload.devices > 1
        if is_sharded:
            xla(".runtime").use_spmd()

        device = "xla" if self._on_xla else "cpu"
        dtype = next(model.parameters()).dtype
        batches = [(x.to(device), y.to(device)) for x, y in workload.batches(dtype)]
        self._batches = itertools.cycle(batches)
        self._model = model.to(device)
        if is_sharded:
            self._shard(workload.devices, batches)
        self._optimizer = workload.make_optimizer(self._model)
        self._forward: Callable[..., torch.Tensor] = self._model
        if backend in COMPILERS:
            self._forward = torch.compile(self._model, backend=COMPILERS[backend])
        self._call: Callable[..., torch.Tensor] = self._step
        if backend == "podling-capture":
            self._call = importlib.import_module("podling").capture(self._step)

    def _shard(self, devices: int, batches: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        spmd = xla(".distributed.spmd")
        mesh = spmd.Mesh(np.arange(devices), (devices,), ("fsdp",))
        fsdp = xla(".experimental.spmd_fully_sharded_data_parallel")
        self._model = fsdp.SpmdFullyShardedDataParallel(self._model, mesh=mesh)
        for tensor in itertools.chain(*batches):
            spmd.mark_sharding(tensor, mesh, ("fsdp", *[None] * (tensor.dim() - 1)))

    def _step(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        if self._optimizer is None:
            with torch.no_grad():
                return torch.nn.functional.cross_entropy(self._forward(inputs), labels)
        self._optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(self._forward(inputs), labels)
        loss.backward()
        self._optimizer.step()
        return loss.detach()

    def record(self) -> None:
        self._loss = self._call(*next(self._batches))

    def sync(self) -> None:
        if self._on_xla:
            xla().sync()

    def finish(self) -> float:
        """Runs what was recorded, and gives the last loss once the device has nothing to do."""
        self.sync()
        if self._on_xla:
            xla(".core.xla_model").wait_device_ops()
        return self._loss.cpu().item()

    def gradient_norms(self) -> list[float]:
        gradients = (p.grad for p in self._model.parameters())
        return [0.0 if g is None else g.cpu().double().norm().item() for g in gradients]

    def compiles(self) -> int:
        """Those that XLA made, and that no disk cache spared."""
        if not self._on_xla:
            return 0
        count = xla(".debug.metrics").counter_value
        return (count("UncachedCompile") or 0) - (count("PersistentCacheHit") or 0)

    def fallbacks(self) -> list[str]:
        return sorted(xla(".debug.metrics").executed_fallback_ops()) if self._on_xla else []
