"""Replicas and SPMD hosts cut what varies from the model, and all at the same places."""

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support.jobs import Job
from support.parity import compiles
from torch_xla.debug import metrics

pytestmark = pytest.mark.long
threads = Job(__file__, "threads", 2)
processes = Job(__file__, "fork", 2)
hosts = Job(__file__, "hosts", 4)


def train(device, width, step):
    """Gives the compiles of each step. `step` takes the model, a batch, a size and the update."""
    generator = torch.Generator().manual_seed(0)
    layers = [nn.Sequential(nn.Tanh(), nn.Linear(width, width)) for _ in range(3)]
    model = nn.Sequential(nn.Linear(4, width), *layers)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3, generator=generator)
    optimizer = torch.optim.SGD(model.to(device).parameters(), 0.1)
    update = optimizer.step
    if device == "xla" and not xr.is_spmd():
        update = lambda: xm.optimizer_step(optimizer)  # noqa: E731
    results, counts = [], []
    for size in range(2, 9):
        optimizer.zero_grad()
        x, before = torch.randn(16, 4, generator=generator).to(device), compiles()
        if device == "xla" and xr.is_spmd():
            xs.mark_sharding(x, xs.Mesh(range(4), (4,), ("data",)), ("data", None))
        results.append(step(model, x, size, update))
        torch_xla.sync(wait=True)
        counts.append(compiles() - before)
    return (results, model.state_dict()), counts


def assert_like_cpu(width, step):
    actual, counts = train("xla", width, step)
    torch.testing.assert_close(actual, train("cpu", width, step)[0], check_device=False)
    return counts


def with_all_three(model, x, size, update):
    losses = model(x - x[:size].mean(0)).square().mean(1)
    losses[:size].mean().backward()
    update()
    return losses.detach()[size:].sum()


def splits():
    return metrics.counter_value("SplitStep") or 0


@threads
def test_threads_cut_alike_though_one_reads_more():
    def step(model, x, size, update):
        if xm.get_ordinal() == 0:
            x[:size].sum().item()
        return with_all_three(model, x, size, update)

    assert_like_cpu(16, step)
    assert splits() >= 5


@processes
def test_a_metric_of_one_replica_leaves_the_collectives_in_one_program():
    def step(model, x, size, update):
        losses = model(x).square().mean(1)
        losses.mean().backward()
        update()
        return losses.detach()[: size if xm.get_ordinal() == 0 else 1].sum()

    assert assert_like_cpu(17, step)[3:] == [1 - xm.get_ordinal()] * 4


@processes
def test_a_metric_that_one_replica_has_read_compiles_the_step_no_more():
    def step(model, x, size, update):
        losses = model(x).square().mean(1)
        if xm.get_ordinal() == 0:
            losses.detach()[:size].sum().item()
        losses.mean().backward()
        update()

    assert max(assert_like_cpu(18, step)[3:]) <= 2
    assert splits() >= 5 or xm.get_ordinal() == 1


@hosts
def test_hosts_cut_alike_and_keep_the_batch_split():
    def step(model, x, size, update):
        if xr.process_index() == 0:
            x[:size].sin()
        losses = model(x * x[:size].std()).square().mean(1)
        losses.mean().backward()
        update()
        return losses.detach()[size:].sum()

    assert assert_like_cpu(19, step)[3:] == [2] * 4
