"""Four processes over Gloo, and two threads of one process on the PJRT plugin."""

import io
import itertools
import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from podling import _engine
from support import workload
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from torch_xla.distributed.parallel_loader import MpDeviceLoader

processes = Job(__file__, "fork", 4)
threads = Job(__file__, "threads", 2)


def everyone(value):
    return xm.mesh_reduce("everyone", value, list)


def own(*values, dtype=torch.float32):
    """values + 10 * ordinal."""
    return (torch.tensor(values) + 10 * xr.global_ordinal()).to("xla", dtype)


def own_share(batches):
    share = [[part.chunk(xr.world_size())[xr.global_ordinal()] for part in b] for b in batches]
    return MpDeviceLoader(share, torch_xla.device())


def assert_cpu_losses(losses):
    workload.assert_cpu_losses(torch.tensor(everyone([x.item() for x in losses])).mean(0).tolist())
    assert len(set(map(tuple, everyone(_engine.fingerprints())))) == 1


@processes
def test_ordinals():
    assert everyone(xr.global_ordinal()) == everyone(xm.get_local_ordinal()) == [0, 1, 2, 3]
    assert (xr.world_size(), xm.xrt_world_size(), xm.get_ordinal()) == (4, 4, xr.process_index())
    assert (torch_xla.device_count(), xr.local_device_count(), xr.host_index()) == (1, 4, 0)
    printed = io.StringIO()
    xm.master_print("hello", fd=printed)
    assert everyone(printed.getvalue()) == ["hello\n", "", "", ""]


@threads
def test_a_captured_step_with_collectives():
    data = own_share(workload.batches())
    assert_cpu_losses(workload.train_captured(workload.model().to("xla"), data, xm.optimizer_step))


@processes
def test_all_reduce():
    x, flags = own(1, 2), own(1, 2, dtype=torch.int32)
    mixed = [own(1), own(2, dtype=torch.int64), own(), own(3, dtype=torch.bfloat16), own(0) > 5]
    with no_fallback():
        results = [xm.all_reduce(op, x) for op in ("sum", "min", "max")]
        results += [xm.all_reduce(xm.REDUCE_MUL, x / 2, groups=[[0, 2], [1, 3]])]
        results += [xm.all_reduce(xm.REDUCE_SUM, x, 0.5, groups=[[0], [1, 2, 3]])]
        results += [xm.all_reduce(op, flags) for op in (xm.REDUCE_AND, xm.REDUCE_OR)]
        assert xm.all_reduce(xm.REDUCE_SUM, mixed) is mixed
    rank = xr.global_ordinal()
    assert [result.tolist() for result in results] == [
        [64, 68],
        [1, 2],
        [31, 32],
        [[5.25, 11], [85.25, 96]][rank % 2],
        [31.5, 33] if rank else [0.5, 1],
        [1, 0],
        [31, 62],
    ]
    assert [tensor.tolist() for tensor in mixed] == [[64], [68], [], [72], [True]]
    assert x.tolist() == [1 + 10 * rank, 2 + 10 * rank]


@processes
def test_collectives_along_every_dimension():
    rank, whole = xr.global_ordinal(), torch.arange(4.0 * 4 * 8 * 12).view(4, 4, 8, 12)
    x, results, expected = whole[rank].to("xla"), [], []
    for dim in range(3):
        results += [xm.all_gather(x, dim), xm.reduce_scatter("sum", x, 1, dim, 4)]
        expected += [torch.cat([*whole], dim), whole.sum(0).chunk(4, dim)[rank]]
        for other in range(3):
            results += [xm.all_to_all(x, dim, other, 4)]
            expected += [torch.cat([it.chunk(4, dim)[rank] for it in whole], other)]
    torch_xla.sync()
    torch.testing.assert_close([it.cpu() for it in results], expected, rtol=0, atol=0)


@processes
def test_what_travels_has_only_one_layout():
    x = own([1, 2], [3, 4], [5, 6], [7, 8])
    with compiled_modules() as modules:
        results = [
            xm.all_reduce("sum", x, pin_layout=False),
            xm.all_gather(x, 1),
            xm.reduce_scatter("sum", x, 1, 0, 4),
            xm.all_to_all(x, 0, 1, 4),
            xm.collective_permute(x, [[0, 1]]),
        ]
        torch_xla.sync(wait=True)
    (text,) = modules
    barriers = re.findall(r"(%\w+) = .stablehlo.optimization_barrier.*-> \(?tensor<8xf32>", text)
    sent = re.findall(r'"stablehlo\.(?:all_\w+|reduce_scatter|collective_permute)"\((%\w+)\)', text)
    assert len([it for it in sent if it in barriers]) == len(results), text


@processes
def test_a_launch_on_one_host_has_a_key_and_exchanges_any_object():
    assert len(set(everyone(os.environ["PODLING_JOB_KEY"]))) == 1
    assert everyone(Path(str(xr.global_ordinal())).is_file)[3].__self__ == Path("3")


@processes
def test_a_read_during_which_pytorch_keeps_the_gil():
    total = xm.all_reduce(xm.REDUCE_SUM, own(1, dtype=torch.int32))
    assert total.untyped_storage()[0] == 64


@processes
def test_other_collectives():
    rank, pairs = xr.global_ordinal(), [[0, 1], [2, 3]]
    output, copies = torch.empty(2, device="xla"), [own(1), own(2, dtype=torch.int64)]
    within_pairs = [own(0)]
    results = [
        xm.all_gather(own([1], [2]), dim=-1),
        xm.all_gather(own(1)[0], groups=[[3, 2], [1, 0]], output=output),
        xm.reduce_scatter(xm.REDUCE_SUM, own(1, 2, 3, 4), 0.25, 0, 4),
        xm.reduce_scatter(xm.REDUCE_MAX, own([1, 2]), 1, 1, 2, groups=pairs),
        xm.reduce_scatter(xm.REDUCE_OR, own(1, 2, dtype=torch.int32), 1, 0, 2, groups=pairs),
        xm.all_to_all(own([1, 2, 3, 4]), 1, 0, 4),
        xm.collective_permute(own(1), [[0, 1], [1, 2], [2, 0]]),
    ]
    xm.collective_broadcast(copies, root_ordinal=2)
    xm.collective_broadcast(within_pairs, 1, pairs)
    assert [result.tolist() for result in (*results, *copies, *within_pairs)] == [
        [[1, 11, 21, 31], [2, 12, 22, 32]],
        [[11, 1], [31, 21]][rank // 2],
        [16 + rank],
        [[[11, 12, 31, 32][rank]]],
        [[11, 14, 31, 54][rank]],
        [[1 + rank], [11 + rank], [21 + rank], [31 + rank]],
        [[21, 1, 11, 0][rank]],
        [21],
        [22],
        [[10, 30][rank // 2]],
    ]


@processes
def test_collectives_have_gradients():
    rank = xr.global_ordinal()
    weights = own(1, 2, 3, 4)
    calls = {
        lambda x: xm.all_reduce("sum", x, 0.5): [32, 34, 36, 38],
        lambda x: xm.all_reduce("max", x): [64, 68, 72, 76] if rank == 3 else [0] * 4,
        lambda x: xm.all_gather(x[:1]): [64 + 4 * rank, 0, 0, 0],
        lambda x: xm.reduce_scatter("sum", x, 1, 0, 4): [10, 50, 90, 130],
        lambda x: xm.all_to_all(x, 0, 0, 4): [1 + rank, 11 + rank, 21 + rank, 31 + rank],
        lambda x: xm.collective_permute(x, [[0, 1]]): [0] * 4 if rank else [11, 12, 13, 14],
    }
    x = own(0, 0, 0, 0).requires_grad_()
    gradients = [torch.autograd.grad((call(x) * weights).sum(), x)[0] for call in calls]
    assert [gradient.tolist() for gradient in gradients] == list(calls.values())


@processes
def test_a_collective_runs_even_where_its_result_is_dropped():
    first, second = xm.all_reduce("sum", own(1)), xm.all_reduce("max", own(1, 2))
    if xr.global_ordinal() % 2:
        del first
    if xr.global_ordinal() > 0:
        del second
    torch_xla.sync()
    if xr.global_ordinal() == 0:
        assert (first.tolist(), second.tolist()) == ([64], [31, 32])


@processes
def test_bad_collectives_are_refused_before_they_are_recorded():
    x = own(1, 2, 3)
    for call, text in [
        (lambda: xm.all_reduce("mean", x), "expected one of"),
        (lambda: xm.all_reduce("sum", x.cpu()), "expected an xla tensor, but got one on cpu"),
        (lambda: xm.all_reduce("sum", x, groups=[[0, 1]]), "each of the 4 replicas once"),
        (lambda: xm.all_gather(x, groups=[[0], [1, 2, 3]]), "must have one size"),
        (lambda: xm.all_gather(x, dim=1), "dimension 1 is out of range"),
        (lambda: xm.reduce_scatter("sum", x, 1, 0, 4), "does not divide among 4 replicas"),
        (lambda: xm.all_to_all(x, 0, 0, 3), "split_count is 3, but a group has 4"),
        (lambda: xm.collective_permute(x, [[0, 1], [2, 1]]), "no source or target twice"),
        (lambda: xm.collective_broadcast([x], 7), "the root 7 has no place"),
    ]:
        with pytest.raises((RuntimeError, TypeError, ValueError), match=text):
            call()


@processes
def test_host_exchanges():
    rank = xr.global_ordinal()
    payloads = xm.rendezvous("large", bytes([rank]) * (rank * 3_000_000))
    assert [(len(it), it[-1:]) for it in payloads[::3]] == [(0, b""), (9_000_000, b"\3")]
    if rank % 2:
        assert xm.rendezvous("odd", str(rank), replicas=[1, 3]) == [b"1", b"3"]
    total = xm.mesh_reduce("tensors", {"x": own(1)}, lambda all: sum(it["x"] for it in all))
    assert (total.device.type, total.tolist()) == ("cpu", [64])


@processes
def test_serial_executor():
    def span():
        start = time.monotonic()
        xmp.MpSerialExecutor().run(lambda: time.sleep(0.05))
        return start, time.monotonic()

    spans = sorted(everyone(xmp.MpSerialExecutor().run(span)))
    assert all(a[1] <= b[0] for a, b in itertools.pairwise(spans))


def seeds_decide_the_weights():
    def weights(seed, device):
        torch.manual_seed(seed)
        xm.rendezvous("all have seeded")
        with torch.device(device):
            first = torch.nn.Linear(4, 4).weight
            xm.rendezvous("all have drawn")
            return (*first.flatten().tolist(), *F.dropout(torch.randn(16)).tolist())

    for device in ("xla", "cpu"):
        assert len(set(everyone(weights(3, device)))) == 1
        own = weights(xr.global_ordinal(), device)
        assert len(set(everyone(own))) == xr.world_size()
        assert weights(0, device) == everyone(own)[0]
    alone = torch.randperm(9, generator=torch.Generator().manual_seed(0))
    torch.default_generator.manual_seed(0)
    with torch.random.fork_rng():
        assert torch.equal(torch.randperm(9), alone)
    assert torch.equal(torch.randperm(9), alone)


@processes
def test_replicas_seeded_alike_start_from_the_same_weights():
    seeds_decide_the_weights()


@processes
def test_training():
    model = workload.model().to("xla")
    model.head.bias.data += xr.global_ordinal()
    xm.broadcast_master_param(model)
    with no_fallback():
        data = workload.one_program_a_step(own_share(workload.batches()))
        assert_cpu_losses(workload.train(model, data, xm.optimizer_step))


@processes
def test_printing_and_saving_on_one_replica_changes_no_collective_program():
    rank, model, losses = xr.global_ordinal(), workload.model().to("xla"), []
    optimizer, before = workload.optimizer_for(model), len(_engine.fingerprints())
    for images, labels in own_share(workload.batches())._loader:
        optimizer.zero_grad()
        loss = workload.loss_of(model, (images.to("xla") * 1, labels.to("xla")))
        if rank == 0:
            loss.item()
        loss.backward()
        xm.optimizer_step(optimizer)
        if rank == 1:
            str(loss)
        if rank == 2:
            xm.save(model.state_dict(), io.BytesIO(), master_only=False)
        losses.append(loss.detach())
    torch_xla.sync(wait=True)
    assert len(_engine.fingerprints()) == before + workload.STEPS
    assert_cpu_losses(losses)


@processes
def test_offsets_that_move_give_all_replicas_one_program_whatever_one_prints():
    data, total = own(*range(7)), own(0, 0)
    before = len(_engine.fingerprints())
    for step, start in enumerate([0, 1, 2, 0, 3]):
        if xr.global_ordinal() == 0 and step % 3 == 0:
            (data[5:] * 2).tolist()
        total += xm.all_reduce("sum", data[start : start + 2] + data[4:6])
        torch_xla.sync(wait=True)
    assert (total - own(0, 0)).tolist() == [704, 744]
    (seen,) = set(everyone(tuple(_engine.fingerprints()[before:])))
    assert len(set(seen)) == 2


@processes
def test_what_replicas_compute_differently_runs_apart_from_their_collectives():
    x, before = own(1), len(_engine.fingerprints())
    for _ in range(2):
        x = xm.all_reduce("sum", -x if xr.global_ordinal() == 3 else x * 2)
    assert x.tolist() == [175]
    (shared,) = set(everyone(tuple(_engine.fingerprints()[before:])))
    assert len(shared) == 2


@processes
def test_ranks_that_a_launcher_has_given_in_another_order():
    """As under Ray or env:// on a TPU, whose ordinals follow the coordinates of its chips."""
    rank = [2, 0, 3, 1][xr.global_ordinal()]
    dist.init_process_group("xla", store=dist.HashStore(), rank=rank, world_size=4)
    try:
        pair = [dist.new_group(members) for members in ([0, 1], [2, 3])][rank // 2]
        whole, swapped, part = (torch.zeros(size).to("xla") for size in (4, 4, 1))
        sent, paired, mine = (torch.tensor([float(rank)]).to("xla") for _ in range(3))
        row = (torch.arange(4.0) + 10 * rank).to("xla")
        dist.all_gather_into_tensor(whole, mine)
        dist.broadcast(sent, 3)
        dist.all_reduce(paired, group=pair)
        dist.reduce_scatter_tensor(part, row)
        dist.all_to_all_single(swapped, row)
        dist.barrier(pair)
        assert (whole.tolist(), sent.item(), part.item()) == ([0, 1, 2, 3], 3, 60 + 4 * rank)
        assert paired.item() == (1, 5)[rank // 2]
        assert swapped.tolist() == [10 * other + rank for other in range(4)]
    finally:
        dist.destroy_process_group()


@processes
def test_torch_distributed():
    dist.init_process_group("xla", init_method="xla://")
    rank = dist.get_rank()
    assert (rank, dist.get_world_size(), dist.get_backend()) == (xr.global_ordinal(), 4, "xla")
    mean, paired, sent, reduced = own(1), own(1), own(1), own(1)
    parts, whole, part, swapped = [own(0) for _ in range(4)], own(*[0] * 4), own(0), own(*[0] * 4)
    groups = [dist.new_group(members) for members in ([0, 2], [1, 3])]
    dist.all_reduce(mean, dist.ReduceOp.AVG, async_op=True).wait()
    dist.all_reduce(paired, group=groups[rank % 2])
    dist.broadcast(sent, 3)
    dist.reduce(reduced, 1, dist.ReduceOp.MAX)
    dist.all_gather(parts, own(1))
    dist.all_gather_into_tensor(whole, own(2))
    dist.reduce_scatter_tensor(part, own(1, 2, 3, 4))
    dist.all_to_all_single(swapped, own(0, 1, 2, 3))
    dist.barrier()
    assert [t.tolist() for t in (mean, paired, sent, reduced, torch.cat(parts), whole, part)] == [
        [16],
        [[22], [42]][rank % 2],
        [31],
        [[1], [31], [21], [31]][rank],
        [1, 11, 21, 31],
        [2, 12, 22, 32],
        [64 + 4 * rank],
    ]
    assert swapped.tolist() == [rank, 10 + rank, 20 + rank, 30 + rank]
    dist.scatter(part, [own(i) for i in range(4)] if rank == 2 else None, 2)
    dist.gather(part, parts if rank == 0 else None, 0)
    torch_xla.sync()
    assert part.item() == 20 + rank
    assert rank > 0 or torch.cat(parts).tolist() == [20, 21, 22, 23]
    objects = [None] * 4
    dist.all_gather_object(objects, "x" * rank)
    assert objects == ["", "x", "xx", "xxx"]


@processes
def test_distributed_data_parallel():
    model = workload.model()
    model.head.bias.data += xr.global_ordinal()
    with no_fallback():
        wrapped = DistributedDataParallel(model.to("xla"))
        data = workload.one_program_a_step(own_share(workload.batches()))
        losses = workload.train(wrapped, data)
    workload.assert_cpu_losses(torch.tensor(everyone([x.item() for x in losses])).mean(0).tolist())
    assert len({tuple(it[-workload.STEPS :]) for it in everyone(_engine.fingerprints())}) == 1
    dist.destroy_process_group()


@threads
def test_each_thread_is_a_replica():
    assert everyone(str(torch_xla.device())) == ["xla:0", "xla:1"]
    assert (xr.world_size(), xr.process_count()) == (2, 1)
    assert xm.all_gather(own(1)).tolist() == [1, 11]
    with pytest.raises(RuntimeError, match="needs a process for each rank"):
        dist.init_process_group("xla", init_method="xla://")


@threads
def test_threads_seeded_alike_start_from_the_same_weights():
    seeds_decide_the_weights()


@threads
def test_threads_train_copies_of_a_wrapped_model():
    original = workload.model()
    model = xmp.MpModelWrapper(original).to(torch_xla.device())
    assert_cpu_losses(workload.train(model, own_share(workload.batches()), xm.optimizer_step))
    torch.testing.assert_close(original.state_dict(), workload.model().state_dict())
