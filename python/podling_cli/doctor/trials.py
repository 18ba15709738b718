"""The computations that are compared with PyTorch on the CPU. Each returns what it has shown."""

import collections
import copy
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import podling
from podling import _engine
from podling.distributed import exchange, spawn
from podling.distributed.collectives import (
    all_gather,
    all_reduce,
    all_to_all,
    collective_broadcast,
    collective_permute,
    reduce_gradients,
    reduce_scatter,
)
from podling.job import topology
from podling.runtime import devices as xla_devices
from podling.runtime import metrics, plugins, ranks, steps
from podling.spmd.mesh import get_1d_mesh
from podling.spmd.sharding import mark_sharding
from podling_cli.doctor import machine
from podling_cli.doctor.findings import Finding

# The trials choose the mode and the precision, must really compile, and report their own failures.
_LEFT_OUT = (
    *("XLA_USE_SPMD", "XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_PERSISTENT_CACHE_PATH"),
    *("WORLD_SIZE", "PODLING_STORE", "PODLING_AGENT", "XRT_TPU_CONFIG"),
)
# A TPU's exp and tanh are less exact than a CPU's; a wrong result is off by far more.
_TOLERANCE = 1e-3
_STEPS = 4
_ROWS = 4  # of a batch, on each device
_WIDTH = 16


class WrongResult(Exception):
    pass


def _compare(what: str, actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference, relative to the largest value."""
    found, expected = actual.detach().cpu(), expected.detach()
    if ops := metrics.executed_fallback_ops():
        raise WrongResult(f"{what} ran {', '.join(ops)} on the CPU instead of the device")
    if found.shape != expected.shape:
        raise WrongResult(f"{what} has shape {list(found.shape)}, not {list(expected.shape)}")
    error = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    if not error <= _TOLERANCE:
        raise WrongResult(f"{what} differs from the CPU's by {error:.2g} of its size")
    return error


def devices() -> str:
    kinds = collections.Counter(info.kind for info in _engine.local_devices())
    own = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return own + f", of {topology.count()} in the job" * (topology.count() > kinds.total())


def computation() -> str:
    def value_and_gradient(x: torch.Tensor) -> torch.Tensor:
        y = (x.requires_grad_() @ x.T).tanh()
        return torch.stack([y, *torch.autograd.grad(y.square().sum(), x)])

    x = torch.randn(128, 128, generator=torch.Generator().manual_seed(0)) / 8
    expected = value_and_gradient(x.clone())
    errors = [
        _compare(f"the result on {device}", value_and_gradient(x.to(device)), expected)
        for device in xla_devices.devices()
    ]
    return f"A matrix product and its gradient on {len(errors)} device(s), within {max(errors):.0e}"


class _Model(nn.Module):
    """Smooth, so that a difference in rounding stays small."""

    def __init__(self) -> None:
        super().__init__()
        self.patches, self.norm = nn.Conv2d(3, _WIDTH, 2, 2), nn.LayerNorm(_WIDTH)
        self.head = nn.Linear(_WIDTH, 10)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.norm(self.patches(images).flatten(2).transpose(1, 2)).unsqueeze(1)
        x = x + nn.functional.scaled_dot_product_attention(x, x, x)
        return self.head(nn.functional.gelu(x).mean((1, 2)))


def _train(
    model: nn.Module, rows: int, place: Callable[[torch.Tensor], torch.Tensor], average: bool
) -> torch.Tensor:
    """The weights' change over some steps."""
    start = nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    # With the usual epsilon, rounding would decide the sign of a step for a gradient near zero.
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3)
    generator = torch.Generator().manual_seed(0)
    for _ in range(_STEPS):
        images = torch.randn(rows, 3, 4, 4, generator=generator)
        labels = torch.randint(10, (rows,), generator=generator)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(place(images)), place(labels)).backward()
        if average:
            reduce_gradients(optimizer)
        optimizer.step()
        steps.sync()
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()]) - start


def _models() -> tuple[nn.Module, nn.Module]:
    """Equal on every replica, whose threads share PyTorch's generator."""
    model, generator = _Model(), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        nn.init.normal_(weight, std=0.3, generator=generator)
    return model, copy.deepcopy(model).to(xla_devices.device())


def _compare_training(
    models: tuple[nn.Module, nn.Module],
    count: int,
    place: Callable[[torch.Tensor], torch.Tensor],
    average: bool = False,
) -> str:
    actual = _train(models[1], _ROWS * count, place, average)
    expected = _train(models[0], _ROWS * count, lambda x: x, False)
    return f"within {_compare('the change of the weights', actual, expected):.0e}"


def training() -> str:
    found = _compare_training(_models(), 1, lambda x: x.to("xla"))
    return f"{_STEPS} steps of AdamW on a convolution and attention, {found}"


def sharding() -> str:
    ranks.use_spmd()
    count, models = topology.count(), _models()
    mesh = get_1d_mesh()

    def split(x: torch.Tensor) -> torch.Tensor:
        moved = x.to("xla")
        mark_sharding(moved, mesh, (0, *[None] * (x.dim() - 1)))
        return moved

    mark_sharding(models[1].get_parameter("head.weight"), mesh, (None, 0))
    found = _compare_training(models, count, split)
    (doubled,) = podling.sharding_report(split(torch.ones(count, 2)) * 2).tensors
    if doubled.shard_shape != (1, 2):
        raise WrongResult(f"a shard has shape {list(doubled.shard_shape)}, not [1, 2]")
    return f"The same as one SPMD program on {count} devices, {found}"


def _on_replica(own: int, file: Path) -> None:
    _use_full_precision()
    count, device = ranks.world_size(), xla_devices.device()
    everyones = torch.arange(1.0, 2 * count * count + 1).view(count, count, 2)
    x = everyones[own].to(device)
    ring = [[replica, (replica + 1) % count] for replica in range(count)]
    collective_broadcast([heard := x.clone()], count - 1)
    results = {
        "collective_broadcast": (heard, everyones[-1]),
        "all_reduce": (all_reduce("sum", x), everyones.sum(0)),
        "all_gather": (all_gather(x), everyones.flatten(0, 1)),
        "reduce_scatter": (
            reduce_scatter("sum", x, 1.0, 0, count),
            everyones.sum(0)[own : own + 1],
        ),
        "all_to_all": (all_to_all(x, 0, 0, count), everyones[:, own]),
        "collective_permute": (collective_permute(x, ring), everyones[own - 1]),
    }
    steps.sync()
    for name, (actual, expected) in results.items():
        _compare(f"{name} on replica {own}", actual, expected)
    found = _compare_training(_models(), count, lambda x: x.chunk(count)[own].to(device), True)
    exchange.rendezvous("every replica has passed")
    if ranks.is_master_ordinal():
        file.write_text(f"{len(results)} collectives, and training as {count} replicas, {found}")


def collectives() -> str:
    with tempfile.TemporaryDirectory() as folder:
        spawn.launch(_on_replica, (file := Path(folder, "shown"),))
        return file.read_text()


def _use_full_precision() -> None:
    torch.set_float32_matmul_precision("highest")  # a TPU would round products to bfloat16


def run(check: str) -> Finding:
    for name in _LEFT_OUT:
        os.environ.pop(name, None)
    if not machine.spans_hosts():
        os.environ.update(PODLING_HOSTS="localhost", PODLING_HOST_INDEX="0")
    _use_full_precision()
    if check == "sharding" and topology.count() == 1:
        return Finding(check, "skipped", "There is only one device.")
    if check == "collectives":
        try:
            plugins.host()
        except RuntimeError as error:  # a plugin whose devices cannot be counted, or no jax
            return Finding(check, "skipped", str(error))
    trials = devices, computation, training, sharding, collectives
    return Finding(check, "ok", {trial.__name__: trial for trial in trials}[check]())
