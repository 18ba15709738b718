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
from podling.runtime import metrics, plugins, ranks, steps, tpu_info
from podling.spmd.mesh import get_1d_mesh
from podling.spmd.sharding import mark_sharding
from podling_cli.doctor import machine, operations
from podling_cli.doctor.comparing import WrongResult, compare
from podling_cli.doctor.findings import Finding
from podling_host.cluster import tpu

# The trials choose the mode and the precision, and report their own failures.
_LEFT_OUT = (
    *("XLA_USE_SPMD", "XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_PERSISTENT_CACHE_READ_ONLY"),
    *("WORLD_SIZE", "PODLING_STORE", "PODLING_AGENT", "XRT_TPU_CONFIG", "PODLING_CACHE_MB"),
)
_STEPS = 4
_ROWS = 4  # of a batch, on each device
_WIDTH = 16


class CacheMiss(Exception):
    pass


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
        compare(f"the result on {device}", value_and_gradient(x.to(device)), expected)
        for device in xla_devices.devices()
    ]
    return f"A matrix product and its gradient on {len(errors)} device(s), within {max(errors):.0e}"


def cache() -> str:
    """In a later process than `computation`."""
    found = computation().rpartition(", ")[2]
    hits, misses = (metrics.counter_value(f"PersistentCache{it}") or 0 for it in ("Hit", "Miss"))
    if misses or not hits:
        raise CacheMiss(f"{hits} program(s) came from the disk cache, and {misses} did not")
    return f"{hits} program(s) that another process had compiled, {found}"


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
    return f"within {compare('the change of the weights', actual, expected):.0e}"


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


def collectives(own: int) -> str:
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
        compare(f"{name} on replica {own}", actual, expected)
    found = _compare_training(_models(), count, lambda x: x.chunk(count)[own].to(device), True)
    return f"{len(results)} collectives, and training as {count} replicas, {found}"


def _transposed(x: torch.Tensor) -> torch.Tensor:
    return 0.9 * x.transpose(0, -1).contiguous()


def unequal(own: int) -> str:
    """The first replica's further work would have XLA lay out its gradients in another way."""
    count, device = ranks.world_size(), xla_devices.device()
    generator = torch.Generator().manual_seed(0)
    images = torch.randn(count, 8, 24, 8, 8, generator=generator)
    weights = torch.randn(136, 24, 3, 3, generator=generator) / 16

    def gradient(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y = nn.functional.conv2d(x, weight.requires_grad_()).tanh()
        return torch.autograd.grad(y.square().sum(), weight)[0]

    whole = gradient(images.flatten(0, 1), weights.clone())
    total = all_reduce("sum", gradient(images[own].to(device), weights.to(device)))
    gathered = all_gather(total[:4].flatten(1))
    results = {
        "all_reduce": (total, whole),
        "all_gather": (gathered, whole[:4].flatten(1).repeat(count, 1)),
    }
    if own == 0:
        for name, (actual, expected) in list(results.items()):
            results[f"{name}, transposed"] = _transposed(actual), _transposed(expected)
    steps.sync()
    errors = [compare(f"{name} on replica {own}", *pair) for name, pair in results.items()]
    return f"Collectives of {count} replicas, one with more work, within {max(errors):.0e}"


def _on_replica(own: int, trial: Callable[[int], str], file: Path) -> None:
    _use_full_precision()
    shown = trial(own)
    exchange.rendezvous("every replica has passed")
    if ranks.is_master_ordinal():
        file.write_text(shown)


def _launch(trial: Callable[[int], str]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        spawn.launch(_on_replica, (trial, file := Path(folder, "shown")))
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
    if check == "kernels":
        return operations.kernels()
    if check in ("collectives", "unequal"):
        try:
            each = plugins.host()
            tpu.require_one_slice(tpu_info.slice_count())
        except RuntimeError as error:  # uncountable devices, no jax, or several slices
            return Finding(check, "skipped", str(error))
        if check == "unequal" and each.process_count < each.device_count:
            return Finding(check, "skipped", "Replicas that share a process run one program.")
        return Finding(check, "ok", _launch(unequal if check == "unequal" else collectives))
    trials = [devices, computation, training, cache, sharding]
    trials += [operations.int64, operations.float64, operations.linalg]
    return Finding(check, "ok", {trial.__name__: trial for trial in trials}[check]())
