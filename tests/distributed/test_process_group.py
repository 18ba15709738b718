"""The whole interface of torch.distributed."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
from support.jobs import Job
from support.parity import compiled_modules, compiles, no_fallback
from support.ranks import groups, start

job = Job(__file__, "fork", 4, GLOO_SOCKET_IFNAME="lo")


def full(size, value, **options):
    return torch.full((size,), float(value), device="xla", **options)


@job
def test_send_and_recv_run_on_the_device():
    rank, parcel = start(), torch.zeros(2, 3, device="xla")
    with compiled_modules() as modules:
        if rank > 0:
            assert dist.recv(parcel.t(), rank - 1) == rank - 1
        parcel += torch.arange(6.0, device="xla").view(2, 3)
        if rank < 3:
            dist.send(parcel.t(), rank + 1)
        torch_xla.sync(wait=True)
    assert parcel.flatten().tolist() == [i * (rank + 1) for i in range(6)]
    assert any("collective_permute" in it for it in modules)


@job
def test_a_ring_in_which_all_send_first_stops_compiling():
    rank, parcel = start(), full(5, dist.get_rank())
    for step in range(8):
        if step == 4:
            before = compiles()
        received = torch.empty_like(parcel)
        ends = (dist.isend, parcel, (rank + 1) % 4), (dist.irecv, received, (rank - 1) % 4)
        if step % 2:
            works = dist.batch_isend_irecv([dist.P2POp(*it) for it in ends])
        else:
            works = [post(*arguments) for post, *arguments in ends]
        for work in works:
            work.wait()
        parcel = received + 1
    assert parcel.tolist() == [rank + 8] * 5
    assert compiles() - before <= 1


@job
def test_tags_any_source_and_transfers_across_a_collective():
    rank, first, second = start(), full(1, 0), full(2, 0, dtype=torch.bfloat16)
    if rank == 1:
        works = [dist.isend(second + 2, 0, tag=2), dist.isend(first + 1, 0, tag=1)]
    dist.all_reduce(count := full(1, 1))
    assert count.item() == 4
    if rank == 0:
        dist.recv(first, 1, tag=1)
        dist.recv(second, 1, tag=2)
        assert (first.tolist(), second.tolist()) == ([1], [2, 2])
        on_cpu = torch.zeros(3, dtype=torch.int64)
        assert {(dist.recv(on_cpu), on_cpu[0].item()) for _ in range(2)} == {(2, 20), (3, 30)}
    elif rank == 1:
        assert all(work.wait() and work.is_completed() for work in works)
    else:
        dist.send(torch.full((3,), 10 * rank), 0)
    with pytest.raises(ValueError, match="this rank itself"):
        dist.isend(first, rank)


@job
def test_xm_sends_over_channels():
    rank = start()
    if rank % 2:
        assert xm.recv(full(2, 0), rank // 2).tolist() == [rank - 1] * 2
    else:
        xm.send(full(2, rank), rank // 2)


@job
def test_parts_of_unequal_sizes():
    rank = start()
    sent, received = (
        [(rank + 2 * it) % 4 for it in range(4)],
        [(it + 2 * rank) % 4 for it in range(4)],
    )
    rows = torch.arange(2.0 * sum(sent)).view(-1, 2) + 100 * rank
    expected = torch.empty(sum(received), 2)
    dist.all_to_all_single(expected, rows, received, sent, groups("cpu", range(4)))
    single, listed = (
        torch.empty_like(expected, device="xla"),
        torch.empty_like(expected, device="xla"),
    )
    parts, part = [full(it, 0) for it in range(4)], full(rank, 0)
    with no_fallback():
        dist.all_to_all_single(single, rows.to("xla"), received, sent)
        dist.all_to_all(list(listed.split(received)), list(rows.to("xla").split(sent)))
        dist.all_gather(parts, full(rank, rank))
        dist.reduce_scatter(part, [full(it, it + rank) for it in range(4)])
    assert single.tolist() == listed.tolist() == expected.tolist()
    assert torch.cat(parts).tolist() == [1, 2, 2, 3, 3, 3]
    assert part.tolist() == [4 * rank + 6] * rank
    with pytest.raises(ValueError, match="rank 0 sends 1 elements to rank 3, which expects 2"):
        dist.all_to_all_single(
            full(4 + (rank == 3), 0), full(4, 0), [1 + (rank == 3), 1, 1, 1], [1] * 4
        )


@job
def test_only_a_subgroups_members_call():
    rank, three, two = start(), groups("xla", [0, 2, 3]), groups("xla", [1, 3])
    x, whole, part = full(3, rank), full(9, 0), full(1, 0)
    if rank != 1:
        dist.all_gather_into_tensor(whole, x, three)
        dist.reduce_scatter_tensor(part, x, group=three)
        dist.broadcast(x, 2, three)
        assert (whole[::3].tolist(), part.item(), x[0].item()) == ([0, 2, 3], 5, 2)
    if rank % 2:
        dist.all_reduce(x, group=two)
    dist.all_reduce(x)
    assert x.tolist() == [10] * 3


@job
def test_each_rank_has_its_own_factor_in_a_premultiplied_sum():
    dist.all_reduce(x := full(2, 1), dist._make_nccl_premul_sum(start() / 2))
    assert x.tolist() == [3, 3]


@job
def test_objects():
    rank = start()
    for device in (None, torch.device("xla")):
        settings = [{"run": "first"}, 7] if rank == 1 else [None, None]
        dist.broadcast_object_list(settings, 1, device=device)
        assert settings == [{"run": "first"}, 7]
    gathered, own = [None] * 4 if rank == 2 else None, [None]
    dist.gather_object("x" * rank, gathered, 2)
    assert rank != 2 or gathered == ["", "x", "xx", "xxx"]
    dist.scatter_object_list(own, gathered, 2)
    assert own == ["x" * rank]
    (dist.recv_object_list if rank % 2 else dist.send_object_list)(own, rank ^ 1)
    assert own == ["x" * (rank & 2)]


@job
def test_functional_and_coalesced_collectives():
    rank, world = start(), dist.group.WORLD

    def exchange(x):
        return [
            funcol.all_reduce(x, "avg", world),
            funcol.all_gather_tensor(x[:1], 0, world),
            funcol.reduce_scatter_tensor(x, "sum", 0, world),
            funcol.all_to_all_single(x, None, None, world),
            funcol.broadcast(x, 3, world),
            *funcol.all_reduce_coalesced([x, x[:1]], "max", world),
        ]

    x = torch.arange(4.0, device="xla") + 10 * rank
    expected = [[15, 16, 17, 18], [0, 10, 20, 30], [60 + 4 * rank]]
    expected += [[rank + 10 * it for it in range(4)], [30, 31, 32, 33], [30, 31, 32, 33], [30]]
    with no_fallback():
        for call in (exchange, torch.compile(exchange, backend="openxla", fullgraph=True)):
            assert [(it + 0).tolist() for it in call(x)] == expected
        with dist._coalescing_manager(world, torch.device("xla")):
            dist.all_reduce(x)
        shifted = funcol.permute_tensor(full(2, rank), [1, 2, 3, 0], world)
    assert (x.tolist(), (shifted + 0).tolist()) == ([60, 64, 68, 72], [(rank - 1) % 4] * 2)


@job
def test_sync_batch_norm_is_batch_norm_of_all_rows():
    rank = start()
    for sizes, momentum in (([3] * 4, 0.1), ([5, 0, 1, 6], None)):
        torch.manual_seed(0)
        whole, weights = torch.randn(2, 12, 3, 2, 2) * 3 + 50
        reference = nn.BatchNorm2d(3, momentum=momentum)
        norm = nn.SyncBatchNorm(3, momentum=momentum).to("xla")
        own = whole.split(sizes)[rank].to("xla").requires_grad_()
        expected = reference(whole.requires_grad_())
        (expected * (weights - 50)).sum().backward()
        with no_fallback():
            actual = norm(own)
            (actual * (weights - 50).split(sizes)[rank].to("xla")).sum().backward()
            dist.all_reduce(norm.weight.grad)
        torch.testing.assert_close(
            (actual, own.grad, norm.weight.grad, norm.state_dict()),
            (
                expected.split(sizes)[rank],
                whole.grad.split(sizes)[rank],
                reference.weight.grad,
                reference.state_dict(),
            ),
            check_device=False,
            rtol=1e-4,
            atol=1e-4,
        )
