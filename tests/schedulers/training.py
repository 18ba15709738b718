"""A small training run that resumes from its checkpoints, and knows nothing of schedulers.

python training.py replicas|spmd FOLDER [raise|die|preempt|early]
"""

import json
import os
import signal
import socket
import sys
from pathlib import Path

import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

BATCH, STEPS, FAULTY_STEP = 16, 6, 3
SIGNALS = {"die": signal.SIGKILL, "preempt": signal.SIGTERM}


def model_and_batches():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))
    return model, [(torch.randn(BATCH, 8), torch.randint(4, (BATCH,))) for _ in range(STEPS)]


def step(model, x, y, reduce=lambda gradients: None):
    model.zero_grad()
    nn.functional.cross_entropy(model(x), y).backward()
    with torch.no_grad():  # torch.optim would cost each process seconds to import
        reduce(gradients := [weight.grad for weight in model.parameters()])
        torch._foreach_add_(list(model.parameters()), gradients, alpha=-0.5)


def weights(model):
    return torch.cat([weight.detach().cpu().flatten() for weight in model.parameters()])


def _fail_once(folder, fault):
    """In the first process of the second host."""
    mark, is_first = Path(folder, "failed"), os.environ.get("LOCAL_RANK", "0") == "0"
    if socket.gethostname() == "node2" and is_first and not mark.exists():
        mark.touch()
        if fault not in SIGNALS:
            raise ValueError("a planted fault")
        os.kill(os.getpid(), SIGNALS[fault])


def train(model, batches, folder, fault=None, reduce=lambda gradients: None):
    """Each rank leaves a file of what it has seen."""
    checkpoints = CheckpointManager(
        f"{folder}/checkpoints", 1, chkpt_on_preemption=fault == "preempt"
    )
    state, done = {"model": model}, 0
    if saved := checkpoints.all_steps():
        checkpoints.restore(done := saved[-1], state)
    for number, (x, y) in enumerate(batches[done:], done + 1):
        if fault and number == FAULTY_STEP:
            _fail_once(folder, fault)
        step(model, x, y, reduce)
        checkpoints.save(number, state)
    seen = {
        "weights": weights(model).tolist(),
        "resumed": done,
        "host": socket.gethostname(),
        "host_index": xr.host_index(),
        "devices": xr.global_runtime_device_count(),
    }
    Path(folder, f"{xr.process_index()}.json").write_text(json.dumps(seen))


def own_rows(batches, rank, count):
    return [[tensor[rank::count].to("xla") for tensor in batch] for batch in batches]


def replica(ordinal, folder, fault=None):
    (model, batches), count = model_and_batches(), xr.world_size()
    own = own_rows(batches, ordinal, count)
    train(model.to("xla"), own, folder, fault, lambda it: xm.all_reduce("sum", it, 1 / count))


def spmd(folder, fault=None):
    xr.use_spmd()
    shape = xr.global_runtime_device_count() // 2, 2
    mesh = xs.Mesh(range(xr.global_runtime_device_count()), shape, ("data", "model"))
    model, batches = model_and_batches()
    xs.mark_sharding(model.to("xla")[0].weight, mesh, ("data", "model"))
    batches = own_rows(batches, 0, 1)
    for x, _ in batches:
        xs.mark_sharding(x, mesh, ("data", None))
    train(model, batches, folder, fault)


if __name__ == "__main__":
    how, *arguments = sys.argv[1:]
    if arguments[-1] == "early":
        _fail_once(*arguments)
    spmd(*arguments) if how == "spmd" else torch_xla.launch(replica, arguments)
