"""Scanned layers' weights stay stacked between steps, which only programs and memory can tell."""

import copy
import random
import tempfile

import pytest
import torch
from torch import nn, optim

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling import _engine
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from support.ranks import everyone
from torch_xla.experimental.distributed_checkpoint import CheckpointManager
from torch_xla.experimental.scan_layers import scan_layers

pytestmark = pytest.mark.long
alone = Job(__file__, "spmd", devices=1)
spmd = Job(__file__, "spmd", devices=4, XLA_USE_SPMD=1)
hosts = Job(__file__, "hosts", devices=4)

IDS = torch.arange(8) % 5
OPTIMIZERS = {
    "adamw": optim.AdamW,
    "one by one": lambda it: optim.AdamW(it, foreach=False),
    "fused": lambda it: optim.AdamW(it, fused=True, amsgrad=True),
    "momentum": lambda it: optim.SGD(it, 0.01, 0.9),
    "fused momentum": lambda it: optim.SGD(it, 0.01, 0.9, fused=True),
    "adagrad": optim.Adagrad,
    "a rate for each": lambda it: optim.Adam(
        {"params": x, "lr": i / 1e4} for i, x in enumerate(it)
    ),
}
# These read values, or leave some layers out.
APART = {"adafactor": optim.Adafactor, "some layers": lambda it: optim.Adam(list(it)[5:])}


class Model(nn.Module):
    def __init__(self, depth, width=6):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(5, width)
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)
        )
        self.double()

    def forward(self, ids, scans=True):
        x = self.table(ids.to(self.table.weight.device))
        for layer in () if scans and x.is_xla else self.layers:
            x = layer(x)
        return (scan_layers(self.layers, x) if scans and x.is_xla else x).square().mean()


def on_device(model):
    """Under SPMD, the weights are split unevenly and the biases have no mark."""
    model = copy.deepcopy(model).to("xla")
    for layer in model.layers if xr.is_spmd() else ():
        xs.mark_sharding(layer[0].weight, xs.get_1d_mesh("fsdp"), ("fsdp", None))
    return model


def train(model, optimizer, ids=IDS, clips=False):
    optimizer.zero_grad()
    model(ids).backward()
    if clips:
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def train_to_the_end(model, optimizer, *batches):
    for ids in batches:
        train(model, optimizer, ids)
    torch_xla.sync(wait=True)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, check_device=False, rtol=1e-6, atol=1e-7)


def check_programs():
    for name, make in OPTIMIZERS.items():
        lines = {}
        for depth in 3, 7:
            ours = on_device(theirs := Model(depth))
            optimizers = [make(it.parameters()) for it in (ours, theirs)]
            for step in range(5):
                train(theirs, optimizers[1], clips="fused" in name)
                with compiled_modules() as modules, no_fallback():
                    train(ours, optimizers[0], clips="fused" in name)
                    optimizers[0].zero_grad()
                    torch_xla.sync(wait=True)
                assert not (modules and step > 1), name
                if modules:
                    lines[depth] = modules[-1].count("\n")
            assert_same(ours.state_dict(), theirs.state_dict())
            assert_same(*(it.state_dict()["state"] for it in optimizers))
        if name != "a rate for each":  # whose numbers are joined
            assert lines[7] == lines[3], name


def check_random_programs(seeds):
    """Whatever is done to one layer or to all, in any order, gives the CPU's values."""

    def clip(it):
        it.optimizer.zero_grad()
        it.model(IDS).backward()
        norm = nn.utils.clip_grad_norm_(it.model.parameters(), 0.01)
        it.optimizer.step()
        it.kept.append(norm)

    def accumulate(it):
        it.optimizer.zero_grad(set_to_none=False)
        for half in IDS.chunk(2):
            it.model(half).backward()
        it.optimizer.step()

    def keep(it):
        weight = it.model.layers[1][0].weight
        it.kept += [x.detach().clone() for x in (weight, weight.grad) if x is not None]

    @torch.no_grad()
    def average(it):
        for mean, param in zip(it.average.parameters(), it.model.parameters(), strict=True):
            mean.lerp_(param, 0.1)

    def reload(it):
        it.model.load_state_dict({key: x.cpu() * 1 for key, x in it.model.state_dict().items()})
        it.optimizer.load_state_dict(copy.deepcopy(it.optimizer.state_dict()))

    def fail(it):
        it.optimizer.zero_grad()
        it.model.layers[0][0].bias.data.add_(0.125)
        for layer in it.model.layers:
            layer[0].weight.data.mul_(0.875)
        with pytest.raises(IndexError):
            train_to_the_end(it.model, it.optimizer, IDS + 1, IDS)
        it.optimizer.zero_grad()

    actions = [
        *[lambda it: train(it.model, it.optimizer)] * 4,
        *(clip, accumulate, keep, average, reload, fail),
        lambda it: torch_xla.sync(),
        lambda it: it.kept.append(it.model.layers[2][0].weight.cpu().detach().clone()),
        lambda it: it.model.layers[2][0].weight.data[1].clamp_(-0.1, 0.1),
        torch.no_grad()(lambda it: it.kept.append(it.model(IDS, scans=False))),
        torch.no_grad()(lambda it: it.kept.append(it.average(IDS))),
        lambda it: it.model.load_state_dict(it.average.state_dict()),
    ]

    class Side:
        def __init__(self, model, make):
            self.model, self.average, self.kept = model, copy.deepcopy(model), []
            self.optimizer = make(model.parameters())
            train(model, self.optimizer)

        def state(self):
            states = [it.state_dict() for it in (self.model, self.average)]
            return [*states, self.optimizer.state_dict()["state"], self.kept]

    makers = [*OPTIMIZERS.values(), *APART.values()]
    for seed in seeds:
        chosen = random.Random(seed).choices(actions, k=14)
        ours, theirs = (
            Side(it, makers[seed % len(makers)]) for it in (on_device(Model(3)), Model(3))
        )
        for action in chosen:
            action(ours)
            action(theirs)
        assert_same(ours.state(), theirs.state())


def check_memory():
    model = on_device(Model(16, width=128))
    optimizer, logged = optim.SGD(model.parameters(), 0.1), []

    def used_after(steps):
        for _ in range(steps):
            train(model, optimizer)
            logged.append(model.layers[3][0].weight.grad)
            torch_xla.sync(wait=True)
        return _engine.memory_stats(0)[0]

    before, share = used_after(3), 4 if xr.is_spmd() else 1
    assert used_after(4) - before == 4 * logged[0].nbytes // share


@alone
def test_a_deeper_model_has_no_longer_program():
    check_programs()


@alone
def test_random_programs():
    check_random_programs(range(18))


@alone
def test_a_step_that_does_not_fit_changes_nothing():
    for earlier_steps in 0, 2:
        ours = on_device(theirs := Model(4))
        pairs = [(it, optim.AdamW(it.parameters())) for it in (ours, theirs)]
        for pair in pairs * earlier_steps:
            train(*pair)
        torch_xla.sync()
        with pytest.raises(torch.OutOfMemoryError):
            train_to_the_end(*pairs[0], torch.arange(1 << 46, device="xla") % 5)
        for pair in pairs * 2:
            train(*pair)
        assert_same(ours.state_dict(), theirs.state_dict())


@alone
def test_a_failed_steps_gradient_raises_once_it_has_left_its_stack():
    model = on_device(Model(3))
    optimizer = optim.SGD(model.parameters(), 0.1)
    train_to_the_end(model, optimizer, IDS, IDS, IDS)
    train(model, optimizer, IDS + 1)
    logged = model.layers[1][0].weight.grad
    torch_xla.sync()
    with pytest.raises(IndexError):
        train_to_the_end(model, optimizer, IDS, IDS)
    with pytest.raises(RuntimeError, match="has no value"):
        logged.cpu()


@alone
def test_a_logged_gradient_keeps_no_other():
    check_memory()


@spmd
def test_a_deeper_model_has_no_longer_program_when_split():
    check_programs()


@spmd
def test_random_programs_when_split():
    check_random_programs(range(18, 27))


@spmd
def test_a_logged_gradient_keeps_no_other_when_split():
    check_memory()


@hosts
def test_one_host_may_read_a_row():
    ours = on_device(theirs := Model(3))
    optimizers = [optim.AdamW(it.parameters()) for it in (ours, theirs)]
    for _ in range(4):
        train(ours, optimizers[0])
        train(theirs, optimizers[1])
        torch_xla.sync()
        if xr.process_index() == 0:
            assert_same(ours.layers[1][0].bias.cpu(), theirs.layers[1][0].bias)
    assert_same(*([x.cpu() for x in it.parameters()] for it in (ours, theirs)))


@hosts
def test_rows_are_saved_while_training_goes_on_and_restored():
    first, second = on_device(theirs := Model(3)), on_device(Model(3))
    pairs = [(it, optim.AdamW(it.parameters())) for it in (first, second, theirs)]
    for pair in pairs * 2:
        train(*pair)
    train(*pairs[1])
    states = [{"model": it.state_dict(), "optimizer": own.state_dict()} for it, own in pairs]
    with tempfile.TemporaryDirectory() as own:
        manager = CheckpointManager(everyone(own)[0], 1)
        manager.save_async(2, states[0])
        for _ in range(3):
            train(*pairs[0])
        manager.join()
        manager.restore(2, states[1])
        everyone(None)
    for pair in pairs[1:] * 3:
        train(*pair)
    for model in first, second:
        assert_same(*([x.cpu() for x in it.parameters()] for it in (model, theirs)))
