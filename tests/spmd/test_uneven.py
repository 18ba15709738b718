"""Dimensions that their axes do not divide are split with padding."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from checkpoints.states import manager, restored, shared_folder
from podling import _engine
from spmd.test_spmd import collectives_in, compile_with_jaxlib, grid, spec_of, square
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

pytestmark = pytest.mark.long

four = Job(__file__, "spmd", 4)
eight = Job(__file__, "spmd", 8)
two_processes = Job(__file__, "hosts", 4)

WORDS, WIDTH = 50257, 16
SPECS = [(("x", "y"), None), ("y", "x"), (None, ("y", "x")), ("x", None)]


def marked(tensor, spec):
    xr.use_spmd()
    return xs.mark_sharding(tensor.to("xla"), square(), spec)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(WORDS, WIDTH, dtype=torch.float64)

    def forward(self, ids):
        logits = F.linear(self.table(ids).tanh(), self.table.weight)
        return F.cross_entropy(logits.flatten(0, 1), ids.roll(1, 1).flatten())


def train(model, optimizer, steps, mark=lambda ids: None):
    losses = []
    for step in steps:
        ids = torch.randint(WORDS, (8, 3), generator=torch.Generator().manual_seed(step))
        ids[0, 0] = WORDS - 1
        mark(ids := ids.to(model.table.weight.device))
        optimizer.zero_grad()
        losses.append(model(ids))
        losses[-1].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        torch_xla.sync()
    return [it.item() for it in losses]


def check_a_vocabulary(mesh, rows, batch):
    def build():
        model = Tied().to("xla")
        xs.mark_sharding(model.table.weight, mesh, (rows, None))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters(), 0.1)}

    def mark(ids):
        xs.mark_sharding(ids, mesh, (batch, None))

    on_cpu = Tied()
    expected = train(on_cpu, torch.optim.Adam(on_cpu.parameters(), 0.1), range(5))
    with shared_folder() as folder, no_fallback():
        state = build()
        losses = train(*state.values(), range(2), mark)
        manager(folder).save(2, state)
        state = build()
        manager(folder).restore(2, state)
        with compiled_modules() as modules:
            losses += train(*state.values(), range(2, 5), mark)
    assert len(modules) == 0
    weight = state["model"].table.weight
    torch.testing.assert_close(losses, expected)
    torch.testing.assert_close(weight.cpu(), on_cpu.table.weight)
    held = podling.sharding_report([weight, weight.grad, state["optimizer"]]).tensors
    assert [it.shard_shape for it in held] == [(WORDS // mesh.shape()[rows] + 1, WIDTH)] * 4


def check_checkpoints():
    """Of two rows in four parts, the second host holds only padding."""
    for shape in [(5, 7), (2, 3)]:
        whole = grid(*shape)
        with shared_folder() as folder:
            manager(folder).save(0, {"each": [marked(whole, it).global_tensor for it in SPECS]})
            assert all(torch.equal(it, whole) for it in restored(folder, 0)["each"])
            specs = SPECS[1:] + SPECS[:1]
            targets = [marked(torch.empty(shape, device="xla"), it).global_tensor for it in specs]
            manager(folder).restore(0, {"each": targets})
            assert torch.equal(sum(targets).cpu(), 4 * whole)


@four
def test_shards_end_in_padding():
    for spec in SPECS:
        for dtype in (torch.float32, torch.bool, torch.complex64):
            whole = grid(5, 7).to(dtype)
            for x in (marked(whole, spec), marked(whole.to("xla") * True, spec)):
                shards = x.local_shards
                assert len({it.data.shape for it in shards}) == 1
                for shard in shards:
                    assert torch.equal(shard.unpadded_data, whole[tuple(shard.indices)])
                    assert shard.data.count_nonzero() == shard.unpadded_data.count_nonzero()
                assert torch.equal(x.cpu(), whole)
    x = marked(grid(5, 7), SPECS[0])
    assert [len(it.unpadded_data) for it in x.local_shards] == [2, 2, 1, 0]
    assert spec_of(marked(grid(1, 2), SPECS[0])) == (None, None)


@four
def test_padding_reaches_no_result():
    x = marked(torch.zeros(5, 7), ("x", "y"))
    shards = x.local_shards
    for shard in shards:
        shard.data.fill_(torch.nan)
        shard.unpadded_data = grid(5, 7)[tuple(shard.indices)]
    x.load_local_shards_(shards)

    def results(x):
        return x.sum(), x.amin(0), x.T @ x, x.softmax(1), x.flatten().cumsum(0), x[-1], x + 1

    torch.testing.assert_close(results(x), results(grid(5, 7)), check_device=False)


@four
def test_an_update_is_in_place_and_sends_nothing():
    x = marked(grid(1001, 3), SPECS[0])
    with compiled_modules() as modules:
        doubled = x.add_(1) * 2
        assert podling.sharding_report(doubled).tensors[0].shard_shape == (251, 3)
    assert re.search(r"1004x3xf32> {[^%]*tf.aliasing_output", modules[0])
    assert collectives_in(compile_with_jaxlib(modules[0], 4)) == set()
    assert torch.equal(doubled.cpu(), grid(1001, 3) * 2 + 2)


@four
def test_a_failed_step_leaves_it_as_it_was():
    x = marked(grid(5, 7), SPECS[0])
    x += x[torch.tensor([5]).to("xla")]
    with pytest.raises(IndexError):
        x.cpu()
    assert torch.equal(x.cpu(), grid(5, 7))


@four
def test_fsdp_splits_a_matrix_that_nothing_divides():
    model = SpmdFullyShardedDataParallel(nn.Linear(7, 9), mesh=xs.get_1d_mesh("fsdp"))
    assert [it.shard_shape for it in podling.sharding_report(model).tensors] == [(3, 7), (9,)]


@four
def test_a_vocabulary_under_tensor_parallelism():
    check_a_vocabulary(square(), "y", "x")


@four
def test_checkpoints():
    check_checkpoints()


@eight
def test_a_vocabulary_under_fsdp():
    xr.use_spmd()
    check_a_vocabulary(xs.get_1d_mesh("fsdp"), "fsdp", "fsdp")


@two_processes
def test_a_vocabulary_on_two_hosts():
    check_a_vocabulary(xs.get_1d_mesh("fsdp"), "fsdp", "fsdp")


@two_processes
def test_checkpoints_on_two_hosts():
    check_checkpoints()
    assert len(set(xm.mesh_reduce("programs", tuple(_engine.fingerprints()), list))) == 1


@two_processes
def test_each_host_loads_its_rows_of_an_uneven_sequence():
    own = grid(4, 5).chunk(2)[xr.process_index()]
    spec = xs.ShardingSpec(square(), ("x", "y"), minibatch=True)
    (batch,) = MpDeviceLoader([own], "xla", input_sharding=spec)
    assert podling.sharding_report(batch).tensors[0].shard_shape == (2, 3)
    assert torch.equal((batch + 1).cpu(), grid(4, 5) + 1)


@four
def test_a_slice_that_shortens_no_shard():
    xr.use_spmd()
    whole, part = grid(8, 8).to("xla"), grid(8, 7).to("xla")
    xs.mark_sharding(whole, square(), ("x", "y"))
    xs.mark_sharding(part, square(), ("x", None))
    whole[:, :-1] = 2 * part
    again = xs.mark_sharding(whole[:, :-1].clone(), square(), ("x", None))
    assert torch.equal(again.cpu(), 2 * grid(8, 7))
