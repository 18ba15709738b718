"""The names that mean something only among replicas or under SPMD."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import torch_xla
import torch_xla.core.functions as xf
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from support.jobs import Job, run_script
from support.parity import assert_parity, compiled_modules, no_fallback
from torch_xla.debug import metrics
from torch_xla.distributed.fsdp import checkpoint_module
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

pytestmark = pytest.mark.long
replicas, spmd = Job(__file__, "threads", devices=2), Job(__file__, "spmd", devices=4)
spec_of = torch_xla._XLAC._get_xla_sharding_spec


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))


def train(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(3):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [param.detach().cpu() for param in model.parameters()]


@replicas
def test_functions_have_the_gradients_of_all_replicas_losses():
    ordinal = xr.global_ordinal()
    x = torch.tensor([ordinal + 1.0]).to("xla").requires_grad_()
    gathered, total = xf.all_gather(x), xf.all_reduce(xm.REDUCE_SUM, x, scale=0.5)
    (gathered.square().sum() * (ordinal + 1) + total.sum()).backward()
    assert (gathered.tolist(), total.item()) == ([1, 2], 1.5)
    assert x.grad.item() == 2 * (ordinal + 1) * (1 + 2) + 1


@replicas
def test_set_replication_cannot_leave_the_replicas():
    xm.set_replication(torch_xla.device(), xm.get_xla_supported_devices())
    assert xr.world_size() == 2
    with pytest.raises(ValueError, match="groups"):
        xm.set_replication(torch_xla.device(), [])


@replicas
def test_a_whole_step_with_its_collective():
    weight = nn.Parameter(torch.zeros(2).to("xla"))
    optimizer = torch.optim.SGD([weight], 1.0)

    @torch_xla.compile(full_graph=True, max_different_graphs=1)
    def step(x):
        optimizer.zero_grad()
        (weight * x).sum().backward()
        xm.optimizer_step(optimizer)

    for _ in range(3):
        step(torch.full([2], xr.global_ordinal() + 1.0).to("xla"))
    assert weight.tolist() == [-4.5, -4.5]


@replicas
def test_openxla_with_a_collective_inside():
    @torch.compile(backend="openxla")
    def mean(x):
        return xm.all_reduce(xm.REDUCE_SUM, x * 2).sin() / 2

    x = torch.tensor([xr.global_ordinal() + 1.0]).to("xla").requires_grad_()
    (result := mean(x)).backward()
    expected = torch.tensor([6.0]).sin() / 2, torch.tensor([6.0]).cos() * 2
    torch.testing.assert_close((result.cpu(), x.grad.cpu()), expected)


@spmd
def test_distribute_tensor():
    from torch.distributed import tensor as dt

    xr.use_spmd()
    mesh, whole = dt.DeviceMesh("xla", [[0, 1], [2, 3]]), torch.arange(16.0).view(4, 4)
    for placements, first_shard in [
        ([dt.Shard(1), dt.Shard(0)], whole[:2, :2]),
        ([dt.Shard(0), dt.Shard(0)], whole[:1]),
        ([dt.Replicate(), dt.Shard(-1)], whole[:, :2]),
        (None, whole),
    ]:
        split = dt.distribute_tensor(whole, mesh, placements)
        assert torch.equal(split.local_shards[0].data, first_shard)
        assert torch.equal(split.cpu(), whole)
    for placements in ([dt.Partial(), dt.Shard(0)], [dt.Shard(2), dt.Shard(0)], [dt.Shard(0)]):
        with pytest.raises(ValueError, match="distribute_tensor: expected"):
            dt.distribute_tensor(whole, mesh, placements)


@spmd
def test_distribute_module():
    from torch.distributed import tensor as dt

    mesh, x = dt.init_device_mesh("xla", (4,)), torch.randn(4, 4)

    def partition(name, module, mesh):
        if name == "0":
            module.weight = nn.Parameter(dt.distribute_tensor(module.weight, mesh, [dt.Shard(0)]))
        elif name == "2":
            dt.distribute_tensor(module.weight, mesh, [dt.Shard(1)])

    def split_input(module, inputs, mesh):
        return dt.distribute_tensor(inputs[0], mesh, [dt.Shard(0)])

    model = dt.distribute_module(network(), mesh, partition, split_input, lambda y, mesh: y * 1)
    with no_fallback():
        torch.testing.assert_close(train(model, x), train(network(), x))
    assert type(model[0].weight) is nn.Parameter
    assert spec_of(model[0].weight) == spec_of(model[0].weight.grad) == "{devices=[4,1]0,1,2,3}"
    assert spec_of(model[2].weight) == "{devices=[1,4]0,1,2,3}"
    assert metrics.metric_data("ExecuteReplicatedTime")[0] >= 3


@spmd
def test_fsdp_with_checkpointing_fences_the_weights():
    x = torch.randn(4, 4)
    model = SpmdFullyShardedDataParallel(checkpoint_module(network()), mesh=xs.get_1d_mesh("fsdp"))
    with no_fallback(), compiled_modules() as modules:
        torch.testing.assert_close(train(model, x.to("xla")), train(network(), x))
    (barrier,) = (line for line in modules[0].splitlines() if "optimization_barrier" in line)
    assert "8x4xf32" in barrier
    assert spec_of(model[0].weight) == "{devices=[4,1]0,1,2,3}"


@spmd
def test_openxla_keeps_shardings():
    mesh, x, model = xs.get_1d_mesh("data"), torch.randn(4, 4), network().to("xla")
    xs.mark_sharding(model[0].weight, mesh, ("data", None))
    batch = xs.mark_sharding(x.to("xla"), mesh, ("data", None))
    compiled = torch.compile(model, backend="openxla")
    with no_fallback():
        torch.testing.assert_close(train(compiled, batch), train(network(), x))
    assert spec_of(model[0].weight) == "{devices=[4,1]0,1,2,3}"


@replicas
def test_collectives_as_autograd_functions():
    x = torch.tensor([xr.global_ordinal() + 1.0]).to("xla").requires_grad_()
    found = [xf.AllGather.apply(x, 0), xf.AllReduce.apply(x, "sum", 0.5, None)]
    found = torch.cat([*found, xf.AllReduceSumLayer.apply(x)])
    found.sum().backward()
    assert (found.tolist(), x.grad.item()) == ([1, 2, 1.5, 3], 5)
    assert xm.xla_rendezvous(bytes([xr.global_ordinal()])) == [b"\0", b"\1"]
    assert xm.xla_replication_devices(torch_xla.devices()) == ["CPU:0", "CPU:1"]


def test_replica_groups_follow_the_chips(monkeypatch):
    xmp = torch_xla.distributed.xla_multiprocessing
    assert xmp.create_optimized_replica_groups() is None
    chips = [{"coords": [x, y, 0]} for y in range(4) for x in range(2)]
    monkeypatch.setattr(xmp, "device_attributes", lambda: chips)
    monkeypatch.setattr(
        xmp, "ranks", SimpleNamespace(replicated=lambda: True, world_size=lambda: 8)
    )
    assert xmp.create_optimized_replica_groups() == [[0, 2, 4, 6, 7, 5, 3, 1]]


def epochs_in_threads():
    from torch_xla.distributed.data_parallel import DataParallel

    def epoch(model, loader, device, context, rate):
        optimizer = context.getattr_or(
            "optimizer", lambda: torch.optim.SGD(model.parameters(), rate, 0.9)
        )
        for x in loader:
            optimizer.zero_grad()
            model(x).square().mean().backward()
            xm.optimizer_step(optimizer)
        return str(device), len(loader)

    parallel, whole, batches = DataParallel(network), network(), torch.randn(5, 2, 4)
    context = torch_xla.distributed.data_parallel.Context("cpu")
    for _ in range(2):
        assert parallel(epoch, list(batches), rate=0.1) == [("xla:0", 2), ("xla:1", 2)]
        epoch(whole, batches[:4].view(2, 4, 4), "cpu", context, 0.1)
    for model in parallel.models:
        torch.testing.assert_close(model.state_dict(), whole.state_dict(), check_device=False)
    assert xr.world_size() == 1
    # One replica fails while the other waits for it.
    parallel(
        lambda _, __, on, ___: xm.all_reduce(
            "sum", torch.ones(1, device=on) * (1 / on.index)
        ).item(),
        [],
    )


def test_data_parallel():
    script = f"import runpy; runpy.run_path({__file__!r})['epochs_in_threads']()"
    done = run_script("-c", script, CPU_NUM_DEVICES=2, timeout=90)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr


@spmd
def test_shardings_as_objects():
    xr.use_spmd()
    mesh, x = xs.Mesh(range(4), (2, 2), ("a", "b")), torch.randn(4, 6)
    expected = xs.mark_sharding(x.to("xla"), mesh, ("b", "a")).sharding_spec
    torch_xla._XLAC._xla_mark_sharding(marked := x.to("xla"), mesh.get_op_sharding(("b", "a")))
    spec = xs.ShardingSpec(mesh, ("b", "a"))
    sent, vector = torch_xla._XLAC._xla_tensors_from_aten(
        [x, x[0]], ["xla:0"] * 2, [spec.xla_spec(x), spec.xla_spec(x[0])]
    )

    def mark(t):
        return torch.ops.xla.dynamo_mark_sharding(
            t * 1, [0, 1, 2, 3], [2, 2], "('a', 'b')", "('b', 'a')"
        )

    compiled = torch.compile(mark, backend="openxla", fullgraph=True)
    for found in (marked, sent, mark(x.to("xla")), compiled(x.to("xla"))):
        assert spec_of(found) == expected
        assert found.cpu().equal(x)
    assert spec_of(vector) == "{replicated}"
    torch_xla._XLAC._xla_mark_sharding(marked, mesh.get_op_sharding(()))
    assert spec_of(marked) == "{replicated}"


@spmd
def test_placements():
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard

    xr.use_spmd()
    mesh = xs.api.convert_to_xla_mesh(DeviceMesh("xla", [[0, 1], [2, 3]]))
    x, placements = torch.randn(4, 6), (Replicate(), Shard(0))
    spec = xs.api.convert_to_xla_partition_spec(x, placements)
    assert spec == (1, None)
    rows = xs.mark_sharding(x.to("xla"), mesh, spec)
    columns = rows.redistribute(mesh, [Shard(1), Replicate()])
    assert (rows.placements, columns.placements) == (placements, (Shard(1), Replicate()))
    assert columns.local_shards[2].data.equal(x[:, 3:])
    assert not hasattr(xs.XLAShardedTensor(x.to("xla")), "placements")


@spmd
def test_shard_map_over_the_mesh():
    import jax
    from jax import P

    xr.use_spmd()
    mesh = xs.Mesh([0, 2, 3, 1], (2, 2), ("data", "model"))
    sharded = jax.shard_map(
        lambda x, w: jax.lax.psum(x @ w, "model"),
        mesh=mesh.get_jax_mesh(),
        in_specs=(P("data", "model"), P("model")),
        out_specs=P("data"),
    )

    def product(x, w):
        if not x.is_xla:
            return x @ w
        xs.mark_sharding(x, mesh, ("data", "model"))
        return torch_xla.core.xla_builder.call_jax(sharded, (x, w))

    assert_parity(product, *(torch.randn(4, 4, requires_grad=True) for _ in range(2)))
