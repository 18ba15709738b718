"""Trains a small model in SPMD or as replicas. Each prints what it has seen as a line of JSON."""

import json
import sys

import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling import sharding_report
from torch_xla._internal import tpu
from torch_xla.debug import metrics
from torch_xla.distributed.parallel_loader import MpDeviceLoader

BATCH = 32


def train(device, rows=range(BATCH), prepare=lambda model: None, load=lambda batches: batches):
    """The model, and the losses on the rows."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    batches = [(torch.randn(BATCH, 8)[rows], torch.randint(4, (BATCH,))[rows]) for _ in range(4)]
    prepare(model.to(device))
    losses = []
    for x, y in load(batches):
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        with torch.no_grad():  # torch.optim would cost each process seconds to import
            gradients = [weight.grad for weight in model.parameters()]
            if device == "xla":
                xm.all_reduce("sum", gradients, 1 / xr.world_size())
            torch._foreach_add_(list(model.parameters()), gradients, alpha=-0.5)
        losses.append(loss.detach())
    return model, [loss.item() for loss in losses]


def tell(**seen):
    seen |= {"host": xr.host_index(), "type": xr.device_type(), "devices": torch_xla.real_devices()}
    seen |= {"master": xm.is_master_ordinal(False), "fallbacks": metrics.executed_fallback_ops()}
    print(json.dumps(seen), flush=True)


def spmd():
    xr.use_spmd()
    shape = xr.global_runtime_device_count() // 2, 2
    mesh = xs.HybridMesh(ici_mesh_shape=shape, axis_names=("data", "model"))
    spec = xs.ShardingSpec(mesh, ("data", None), minibatch=True)
    model, losses = train(
        "xla",
        rows := spec.local_rows(BATCH),
        lambda model: xs.mark_sharding(model[0].weight, mesh, ("data", "model")),
        lambda batches: MpDeviceLoader(batches, "xla", input_sharding=spec),
    )
    report, attributes = sharding_report(model), xr.global_runtime_device_attributes()
    pairs = [[attributes[n]["coords"] for n in pair] for pair in mesh.get_logical_mesh()]
    tell(
        losses=losses,
        rows=rows,
        shards=report.tensors[0].host_shards,
        silent=report.silent_hosts,
        pairs_share_chips=all(first == second for first, second in pairs),
    )


def replica(ordinal):
    rows = range(ordinal, BATCH, xr.world_size())
    _, losses = train("xla", rows, load=lambda batches: MpDeviceLoader(batches, "xla"))
    tell(losses=losses, ordinal=ordinal, chips=tpu.num_available_chips())


if __name__ == "__main__":
    spmd() if sys.argv[1] == "spmd" else torch_xla.launch(replica, start_method=sys.argv[1])
