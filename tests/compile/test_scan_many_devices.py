"""Loops under SPMD keep their shardings, and among replicas their collectives."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling import _engine
from support.jobs import Job
from support.parity import compiled_modules, no_fallback, no_host_read
from torch_xla.experimental.fori_loop import while_loop
from torch_xla.experimental.gradient_accumulation import gradient_accumulation
from torch_xla.experimental.scan import scan
from torch_xla.experimental.scan_layers import scan_layers

pytestmark = pytest.mark.long
replicas = Job(__file__, "fork", devices=2)
spmd = Job(__file__, "spmd", devices=4, XLA_USE_SPMD=1)


def tiles(tensor):
    sharding = _engine.placement(tensor)[0]
    return sharding and sharding.tile_counts()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(x)
        if x.is_xla:
            xs.mark_sharding(hidden, xs.get_global_mesh(), ("fsdp", None, "model"))
        heads = hidden.unflatten(2, (2, 16)).transpose(1, 2)
        seen = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        return x + self.down(seen.transpose(1, 2).flatten(2))


def sharded_copy(layers):
    mesh = xs.Mesh(range(4), (2, 2), ("fsdp", "model"))
    xs.set_global_mesh(mesh)
    ours = copy.deepcopy(layers).to("xla")
    for layer in ours:
        xs.mark_sharding(layer.up.weight, mesh, ("model", "fsdp"))
        xs.mark_sharding(layer.down.weight, mesh, ("fsdp", "model"))
    return ours, mesh


def assert_same_gradients(ours, theirs):
    for a, b in zip(ours.parameters(), theirs.parameters(), strict=True):
        torch.testing.assert_close(a.grad.cpu(), b.grad)


@spmd
def test_weights_gradients_and_activations_stay_split():
    torch.manual_seed(0)
    theirs, x = nn.Sequential(Block(), Block(), Block()), torch.randn(4, 8, 16)
    ours, mesh = sharded_copy(theirs)
    with compiled_modules() as modules, no_fallback(), no_host_read():
        out = scan_layers(ours, xs.mark_sharding(x.to("xla"), mesh, ("fsdp", None, None)))
        out.square().mean().backward()
        torch_xla.sync(wait=True)
    theirs(x).square().mean().backward()
    assert_same_gradients(ours, theirs)
    assert tiles(out)[0] == 2
    assert tiles(ours[1].up.weight.grad) == [2, 2]
    # The stack is an argument, and split as its rows are.
    assert re.search(r'tensor<3x32x16xf32> \{[^%]*\[\{\}, \{"a1"\}, \{"a0"\}\]', modules[-1])
    forward = modules[-1].split("stablehlo.while")[1]
    assert re.search(r'constraint.*\[\{"a0"\}, \{\}, \{"a1"\}\].*4x8x32', forward)


@spmd
def test_marks_on_rows_and_on_accumulated_gradients():
    torch.manual_seed(0)
    theirs, x = nn.Sequential(Block()), torch.randn(3, 4, 8, 16)
    ours, mesh = sharded_copy(theirs)
    batches = xs.mark_sharding(x.to("xla"), mesh, (None, "fsdp", None, None))
    gradient_accumulation(lambda x: ours(x).square().mean(), (batches,), ours)
    _, doubled = scan(lambda c, x: (c, 2 * x), (), batches)
    torch_xla.sync()
    theirs(x.flatten(0, 1)).square().mean().backward()
    assert_same_gradients(ours, theirs)
    assert tiles(ours[0].up.weight.grad) == [2, 2]
    assert tiles(doubled) == [1, 2, 1, 1]


@replicas
def test_a_collective_runs_in_each_round_and_in_its_gradient():
    x = torch.full((3, 2), xr.global_ordinal() + 1.0).to("xla").requires_grad_()
    before = xm.all_reduce("sum", x.detach())
    total, _ = scan(lambda c, x: (2 * c + xf.all_reduce("sum", x), None), before[0] * 0, x)
    total.sum().backward()
    torch_xla.sync()
    assert total.tolist() == [21, 21]
    assert x.grad[:, 0].tolist() == [8, 4, 2]
    with pytest.warns(UserWarning, match="collective"):
        (y,) = while_loop(lambda y: y.sum() < 99, lambda y: (xm.all_reduce("sum", y),), (before,))
    assert y[0].tolist() == [24, 24]
