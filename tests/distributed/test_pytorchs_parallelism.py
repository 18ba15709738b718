"""PyTorch's own ways to split a model give the losses of one device, and stop compiling."""

import functools
import io
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import podling
import torch_xla
import torch_xla.core.xla_model as xm
from podling import _engine
from support.jobs import Job
from support.parity import compiles, no_fallback
from support.ranks import everyone, start
from torch_xla.debug import metrics
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

pytestmark = pytest.mark.long

job = Job(__file__, "fork", 4)
STEPS = 10


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


def make_model(width=16, depth=2):
    torch.manual_seed(0)
    return nn.Sequential(*(Block(width) for _ in range(depth)))


def batches():
    return torch.randn(STEPS, 2, 16, 16, generator=torch.Generator().manual_seed(1))


def adam(model, **options):
    return torch.optim.Adam(model.parameters(), 1e-2, **options)


def step_of(model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        return loss.detach()

    return step


@functools.cache
def cpu_losses():
    model = make_model()
    step = step_of(model, adam(model))
    return [step(*batch).item() for batch in batches()]


def programs():
    return metrics.metric_data("ExecuteTime")[0]


def train(step, part=0, parts=1, steps=range(STEPS), warm_up=4):
    """After the first steps, each is one program that has been compiled."""
    losses = []
    with no_fallback():
        for index in steps:
            loss = step(*(it.chunk(parts)[part].to("xla") for it in batches()[index]))
            torch_xla.sync(wait=True)
            losses.append(loss.item())
            if len(losses) == warm_up:
                before = compiles(), programs()
    if len(losses) > warm_up:
        since = compiles() - before[0], programs() - before[1]
        assert since == (0, len(losses) - warm_up), since
    mean = torch.tensor(everyone(losses)).mean(0).tolist()
    assert mean == pytest.approx([cpu_losses()[it] for it in steps], abs=1e-4)
    assert len(set(everyone(_engine.fingerprints()[-1]))) == 1


def sharded(model, mesh, **options):
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def tensor_parallel(model, mesh):
    return parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})


@job
def test_a_mesh_makes_the_process_group_and_real_dtensors():
    mesh, whole = (
        init_device_mesh("xla", (2, 2), mesh_dim_names=("a", "b")),
        torch.arange(35.0).view(5, 7),
    )
    assert (dist.get_backend(), mesh.device_type, mesh["b"].size()) == ("xla", "xla", 2)
    with no_fallback():
        x = distribute_tensor(whole + dist.get_rank(), mesh, [Shard(0), Shard(1)])
        moved = x.redistribute(mesh, [Shard(1), Replicate()])
        product = x @ x.t()
    assert isinstance(x, DTensor)
    assert x.to_local().device.type == "xla"
    row, column = mesh.get_coordinate()
    assert x.to_local().tolist() == whole.chunk(2)[row].chunk(2, 1)[column].tolist()
    assert moved.full_tensor().tolist() == whole.tolist()
    assert product.full_tensor().tolist() == (whole @ whole.t()).tolist()
    ones = DTensor.from_local(torch.ones(2, device="xla"), mesh, [Partial(), Partial()])
    assert ones.full_tensor().tolist() == [4, 4]


@job
def test_random_shards_differ_and_random_replicas_do_not():
    mesh = init_device_mesh("xla", (2, 2))
    torch.manual_seed(0)
    x = distribute_tensor(torch.zeros(2, 8), mesh, [Shard(0), Replicate()])
    first, second = (everyone(x.normal_().to_local().tolist()) for _ in range(2))
    assert first[0] == first[1] != first[2] == first[3]
    assert second[0] not in first


@job
def test_fully_shard():
    model = sharded(make_model(), init_device_mesh("xla", (4,)))
    train(step_of(model, adam(model)), start(), 4)


@job
def test_fully_shard_of_rows_that_do_not_divide():
    rank, x = start(), torch.arange(24.0).view(8, 3).sin()
    layers = [make_model(3, 1) for _ in range(2)]
    sharded(layers[1], init_device_mesh("xla", (4,)))
    for model, rows in zip(layers, (x, x.chunk(4)[rank].to("xla")), strict=True):
        step = step_of(model, torch.optim.SGD(model.parameters(), 0.1))
        for _ in range(2):
            step(rows, rows.cos())
    whole = {name: it.full_tensor().cpu() for name, it in layers[1].state_dict().items()}
    torch.testing.assert_close(whole, layers[0].state_dict())


@job
def test_fully_shard_holds_a_quarter():
    def used():
        torch_xla.sync(wait=True)
        return xm.get_memory_info()["bytes_used"]

    before, model = used(), make_model(512)
    whole = 3 * sum(it.nbytes for it in model.parameters())
    optimizer = adam(sharded(model, init_device_mesh("xla", (4,))))
    for _ in range(3):
        step_of(model, optimizer)(*torch.ones(2, 4, 512, device="xla"))
    optimizer.zero_grad()
    assert 0.24 < (used() - before) / whole <= 1.1 / 4


@job
def test_fully_shard_in_mixed_precision():
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = sharded(make_model(), init_device_mesh("xla", (4,)), mp_policy=policy)
    step = step_of(model, adam(model))
    with no_fallback():
        losses = [step(*it.to("xla", torch.bfloat16)).item() for it in batches()[:3]]
    assert losses == pytest.approx(cpu_losses()[:3], rel=2**-6)


@job
def test_a_sharded_model_is_saved_whole():
    model = sharded(make_model(), init_device_mesh("xla", (4,)))
    expected, file = make_model().state_dict(), io.BytesIO()
    xm.save(model.state_dict(), file, master_only=False)
    saved = torch.load(io.BytesIO(file.getvalue()))
    torch.testing.assert_close({k: it.full_tensor().cpu() for k, it in saved.items()}, expected)
    options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    doubled = {name: 2 * it for name, it in expected.items()}
    set_model_state_dict(model, {} if start() else dict(doubled), options=options)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.testing.assert_close(whole, doubled, check_device=False)


@job
def test_each_ranks_own_chunk_is_one_program_for_all():
    mesh = init_device_mesh("xla", (4,))
    x = DTensor.from_local(torch.arange(16.0, device="xla").view(2, 8), mesh, [Partial()])
    whole = x.redistribute(mesh, [Replicate()]).redistribute(mesh, [Shard(1)]).sin().full_tensor()
    torch.testing.assert_close(whole.cpu(), (4 * torch.arange(16.0)).view(2, 8).sin())
    assert len(set(everyone(_engine.fingerprints()[-1]))) == 1


@job
def test_hybrid_sharding():
    model = sharded(make_model(), init_device_mesh("xla", (2, 2), mesh_dim_names=("copy", "shard")))
    train(step_of(model, adam(model)), start(), 4)


@job
def test_tensor_parallelism():
    model = tensor_parallel(make_model().to("xla"), mesh := init_device_mesh("xla", (4,)))
    for block in model:
        torch.distributed.tensor.distribute_module(block.norm, mesh, None, *as_replicated(mesh))
    train(step_of(model, adam(model)))


def as_replicated(mesh):
    return (
        lambda _module, inputs, _mesh: DTensor.from_local(inputs[0], mesh, [Replicate()]),
        lambda _module, output, _mesh: output.to_local(),
    )


def in_two_dimensions():
    mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("data", "model"))
    model = tensor_parallel(make_model().to("xla"), mesh["model"])
    for block in model:
        torch.distributed.tensor.distribute_module(
            block.norm, mesh["model"], None, *as_replicated(mesh["model"])
        )
    return sharded(model, mesh["data"])


@job
def test_both_at_once():
    model = in_two_dimensions()
    train(step_of(model, adam(model)), start() // 2, 2)


@job
def test_a_checkpoint_resumes_under_another_split():
    def state_of(model, optimizer):
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))

    with tempfile.TemporaryDirectory() as own:
        folder = everyone(own)[0]
        model = sharded(make_model(), init_device_mesh("xla", (4,)))
        train(step_of(model, optimizer := adam(model)), start(), 4, range(3))
        dcp.save(state_of(model, optimizer), checkpoint_id=folder)

        model = in_two_dimensions()
        state = state_of(model, optimizer := adam(model))
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
        train(step_of(model, optimizer), start() // 2, 2, range(3, STEPS))


@job
def test_the_checkpoint_manager_takes_dtensors():
    rank, line = start(), init_device_mesh("xla", (4,))
    with tempfile.TemporaryDirectory() as own:
        manager = CheckpointManager(everyone(own)[0], 1)
        model = sharded(make_model(), line)
        step = step_of(model, optimizer := adam(model))
        train(step, rank, 4, range(3))
        manager.save_async(3, {"model": model, "optimizer": optimizer})
        train(step, rank, 4, range(3, 4))

        model = in_two_dimensions()
        state = {"model": model, "optimizer": (optimizer := adam(model))}
        manager.restore(3, state)
        train(step_of(model, optimizer), rank // 2, 2, range(3, 6))
        manager.save(6, state)

        model = sharded(make_model(), line)
        manager.restore(6, {"model": model, "optimizer": (optimizer := adam(model))})
        train(step_of(model, optimizer), rank, 4, range(6, STEPS))

        # A rank with no row, copies, and two meshes that hold different values.
        square, rows = init_device_mesh("xla", (2, 2), mesh_dim_names=("a", "b")), torch.eye(3)
        state = {
            "uneven": distribute_tensor(rows, line, [Shard(0)]),
            "copies": distribute_tensor(rows, square, [Replicate(), Shard(1)]),
            "own": distribute_tensor(rows + rank // 2, square["b"], [Shard(0)]),
        }
        manager.save(7, state)
        expected = {"uneven": rows, "copies": rows, "own": rows + rank // 2}
        manager.restore(7, whole := {})
        torch.testing.assert_close(whole, expected)
        manager.restore(7, state := {name: torch.zeros_like(it) for name, it in state.items()})
        torch.testing.assert_close({k: it.full_tensor().cpu() for k, it in state.items()}, expected)
        with pytest.raises(TypeError, match="no Partial placement"):
            manager.save(8, {"sum": DTensor.from_local(rows.to("xla"), line, [Partial()])})
        assert manager.all_steps() == [3, 6, 7]
        everyone(None)  # before the folder goes


def train_in_stages(schedule_type):
    rank, reference = start(), make_model(depth=4)
    block = make_model(depth=4)[rank].to("xla")
    schedule = schedule_type(PipelineStage(block, rank, 4, torch_xla.device()), 4, F.mse_loss)
    optimizer, its_optimizer = adam(block), adam(reference)
    for index, (x, y) in enumerate(batches()):
        if index == 4:
            before = compiles()
        losses = []
        optimizer.zero_grad()
        with no_fallback():
            inputs = [x.to("xla")] if rank == 0 else []
            schedule.step(
                *inputs, **({"target": y.to("xla"), "losses": losses} if rank == 3 else {})
            )
            optimizer.step()
        its_optimizer.zero_grad()
        (expected := F.mse_loss(reference(x), y)).backward()
        its_optimizer.step()
        if rank == 3:
            assert torch.stack(losses).mean().item() == pytest.approx(expected.item(), abs=1e-4)
    assert compiles() == before


@job
def test_a_gpipe_schedule():
    train_in_stages(ScheduleGPipe)


@job
def test_a_1f1b_schedule():
    train_in_stages(Schedule1F1B)


def ddp():
    return DistributedDataParallel(make_model().to("xla"))


@job
def test_compiled_ddp():
    for options in ({}, {"backend": "openxla"}):
        torch._dynamo.reset()
        model = torch.compile(ddp(), **options)
        train(step_of(model, adam(model)), start(), 4)


@job
def test_ddp_as_a_full_graph():
    model = ddp()
    train(torch_xla.compile(step_of(model, adam(model)), full_graph=True), start(), 4)


@job
def test_captured_ddp_is_replayed():
    model, before = ddp(), metrics.counter_value("Replay") or 0
    train(podling.capture(step_of(model, adam(model))), start(), 4, warm_up=5)
    assert (metrics.counter_value("Replay") or 0) - before >= STEPS - 4
