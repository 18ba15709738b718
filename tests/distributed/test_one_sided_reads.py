"""Any rank may read any tensor at any time, as it may over Gloo."""

import io
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import torch_xla
from podling import _engine
from support import workload
from support.jobs import Job
from support.parity import compiles
from support.ranks import everyone, groups, own_share, start

pytestmark = pytest.mark.long

job = Job(__file__, "fork", 4, GLOO_SOCKET_IFNAME="lo")
SUBGROUPS = ([0, 1], [2, 3], [0, 2], [1, 3], [0, 1, 3])


def run_random_program(seed, device, with_subgroups):
    """What this rank has read."""
    rank, choose = dist.get_rank(), random.Random(seed)
    torch.manual_seed(seed + rank)
    tensors, seen = [it.to(device) for it in torch.rand(4, 4, 2, dtype=torch.float64)], []
    for _ in range(24):
        a, b, c = (choose.randrange(len(tensors)) for _ in range(3))
        members = choose.choice([range(4), *SUBGROUPS * with_subgroups])
        kind = choose.choice(["new", "write", "view", "collective", "read"] * 3 + ["sync"])
        form, root, readers = choose.randrange(4), choose.choice(members), choose.randrange(1, 16)
        group, x = groups(device, members), tensors[a]
        if kind == "new":
            tensors[c] = (x * tensors[b]).sin()
        elif kind == "write":
            x.mul_(0.5).add_(tensors[b].cos())
        elif kind == "view":
            x[form].copy_(tensors[b].sum(0))
        elif kind == "read" and readers >> rank & 1:
            seen.append((x.max() if form % 2 else x).cpu().clone())
        elif kind == "sync":
            torch_xla.sync()
        elif kind == "collective" and rank in members:
            if form == 0:
                dist.all_reduce(x, group=group)
            elif form == 1:
                dist.broadcast(x, root, group)
            elif form == 2:
                parts = [torch.empty_like(x) for _ in members]
                dist.all_gather(parts, x, group)
                tensors[c] = parts[0] - parts[-1] / 2
            else:
                dist.all_reduce(x[1:3], dist.ReduceOp.MAX, group)
    torch_xla.sync(wait=True)
    return [*seen, *(it.cpu() for it in tensors)]


def assert_as_over_gloo(seeds, with_subgroups):
    for seed in seeds:
        actual = run_random_program(seed, "xla", with_subgroups)
        torch.testing.assert_close(actual, run_random_program(seed, "cpu", with_subgroups))


@job
def test_random_programs_agree_with_gloo_and_have_equal_fingerprints():
    start()
    assert_as_over_gloo(range(12), with_subgroups=False)
    (fingerprints,) = set(everyone(tuple(_engine.fingerprints())))
    assert len(fingerprints) > 24


@job
def test_random_programs_with_subgroups_agree_with_gloo():
    assert_as_over_gloo(range(100, 108), with_subgroups=True)
    assert len(set(everyone(tuple(_engine.fingerprints())))) == 1


@job
def test_a_loop_in_which_one_rank_logs_stops_compiling():
    weight, seen = torch.ones(3, device="xla"), []
    torch_xla.sync()
    before = compiles()
    for _ in range(100):
        loss = (weight * (dist.get_rank() + 1)).sum()
        dist.all_reduce(loss)
        weight += 1
        if dist.get_rank() == 0:
            seen.append(loss.item())
    assert (weight.tolist(), loss.item()) == ([101] * 3, 3000)
    assert dist.get_rank() > 0 or seen == [30 * (step + 1) for step in range(100)]
    assert compiles() - before <= 6


@job
def test_many_reads_of_one_rank_change_no_shared_program():
    torch_xla.sync(wait=True)
    shared, before = torch.ones(5, device="xla").exp(), len(_engine.fingerprints())
    if dist.get_rank() == 2:
        assert [torch.full((), i, device="xla").neg().item() for i in range(12)][-1] == -11
    dist.all_reduce(total := shared * 2)
    torch.testing.assert_close(total.cpu(), torch.full((5,), 8 * torch.e))
    assert len(set(everyone(tuple(_engine.fingerprints()[before:])))) == 1


@job
def test_a_rank_that_waits_outside_podling_serves_one_that_reads():
    dist.all_reduce(total := torch.ones(7, device="xla"))
    assert dist.get_rank() != 1 or total.sum().item() == 28
    dist.barrier(groups("cpu", range(4)))
    assert total.tolist() == [4] * 7


def train_and_log(look):
    """`look` gets the loss and the model at three places of each step."""
    model = DistributedDataParallel(workload.model().to("xla"))
    optimizer, losses = workload.optimizer_for(model), []
    for step, batch in enumerate(own_share(workload.batches())):
        if step == 4:
            before = compiles(), len(_engine.fingerprints())
        optimizer.zero_grad()
        loss = workload.loss_of(model, [it.to("xla") for it in batch])
        look("forward", loss, model)
        loss.backward()
        look("backward", loss, model)
        optimizer.step()
        look("step", loss, model)
        losses.append(loss.detach())
    torch_xla.sync(wait=True)
    counts = compiles() - before[0], len(_engine.fingerprints()) - before[1]
    workload.assert_cpu_losses(torch.tensor(everyone([x.item() for x in losses])).mean(0).tolist())
    return counts


@job
def test_ddp_stays_one_program_whoever_logs():
    def look(place, loss, model):
        if (place, dist.get_rank()) in (("forward", 0), ("step", 1)):
            assert loss.item() > 0
        if (place, dist.get_rank()) == ("backward", 2):
            assert next(model.parameters()).grad.norm().item() > 0
        if (place, dist.get_rank()) == ("step", 3):
            torch.save(model.state_dict(), io.BytesIO())

    compiled, programs = train_and_log(look)
    assert compiled <= 1  # the last, which no next step ends
    assert programs <= workload.STEPS - 3


@job
def test_ddp_with_batches_of_different_sizes_shares_only_equal_programs():
    def gradient(device):
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(3))).to(device)
        group = groups(device, range(4))
        model = DistributedDataParallel(model, process_group=group, bucket_cap_mb=1e-4)
        for _ in range(3):
            model(torch.randn(1 + dist.get_rank(), 4).to(device)).square().sum().backward()
        return [it.grad.cpu() for it in model.parameters()]

    torch.testing.assert_close(gradient("xla"), gradient("cpu"))
    assert len(set(everyone(tuple(_engine.fingerprints()[-12:])))) == 1


@job
def test_random_numbers_do_not_depend_on_who_reads():
    def draw(reader):
        torch.manual_seed(5)
        x = torch.rand(6, device="xla")
        for _ in range(2):
            dist.all_reduce(x)
            x = F.dropout(x) + torch.rand_like(x)
            if dist.get_rank() == reader:
                x.tolist()
        return x.cpu()

    torch.testing.assert_close(draw(3), draw(None))


@job
def test_a_failure_after_another_ranks_read_undoes_only_what_follows_it():
    weight = torch.ones(3).to("xla")
    dist.all_reduce(weight)
    weight += 1
    assert dist.get_rank() > 0 or weight.tolist() == [5] * 3
    picked = weight[torch.tensor([7]).to("xla")]
    weight += picked
    dist.all_reduce(weight)
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    assert weight.tolist() == [5] * 3


def train_on_uneven_batches(device):
    torch.manual_seed(0)
    group = groups(device, range(4))
    model = DistributedDataParallel(torch.nn.Linear(3, 2).to(device), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join():
        for x in torch.randn(4, 6, 2, 3)[dist.get_rank(), : 3 + dist.get_rank()]:
            optimizer.zero_grad()
            model(x.to(device)).square().mean().backward()
            optimizer.step()
    return model.state_dict()


@job
def test_ddps_join():
    actual, expected = map(train_on_uneven_batches, ("xla", "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False)


def consolidated_state(device):
    torch.manual_seed(0)
    group = groups(device, range(4))
    model = torch.nn.Sequential(*(torch.nn.Linear(3, 3) for _ in range(3))).to(device)
    model = DistributedDataParallel(model, process_group=group)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, group, lr=0.1)
    for x in torch.randn(4, 3, 2, 3)[dist.get_rank()]:
        optimizer.zero_grad()
        model(x.to(device)).square().mean().backward()
        optimizer.step()
    optimizer.consolidate_state_dict(to=0)
    return model.state_dict(), optimizer.state_dict()["state"] if dist.get_rank() == 0 else {}


@job
def test_pytorchs_zero_consolidates_its_state():
    actual, expected = map(consolidated_state, ("xla", "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False)
