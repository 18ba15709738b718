"""What waits in the host's memory, on the CPU and on a stand-in for four GPUs."""

import copy

import pytest
import torch
from torch import nn

import podling
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from spmd.test_spmd import grid, spec_of, square
from support.jobs import Job
from support.parity import compiled_modules, no_fallback
from torch_xla.experimental.stablehlo_custom_call import place_to_device, place_to_host

gpus = Job(__file__, "spmd", 4)


def placements(modules):
    text = "".join(modules)
    return [text.count(f'_xla_buffer_placement = "{it}"') for it in ("pinned_host", "device")]


def check_gradient(function, x):
    with no_fallback(), compiled_modules() as modules:
        function(x.requires_grad_()).backward(x.detach())
        torch_xla.sync()
    torch.testing.assert_close(x.grad.cpu(), grid().sin().cos() * grid().cos() * grid())
    return modules


def with_saved_tensors_on_host(x):
    with torch.autograd.graph.saved_tensors_hooks(place_to_host, place_to_device):
        return x.sin().sin()


def there_and_back(x):
    return place_to_device(place_to_host(x.sin())).sin()


def test_nothing_moves_on_the_cpu():
    for function in (with_saved_tensors_on_host, there_and_back):
        assert placements(check_gradient(function, grid().to("xla"))) == [0, 0]
    with pytest.raises(TypeError, match="place_to_host: expected an xla tensor"):
        place_to_host(grid())


@pytest.mark.long
@gpus
def test_saved_tensors_wait_on_the_host():
    from support import stand_in_gpu

    stand_in_gpu.start()
    xr.use_spmd()
    x = xs.mark_sharding(grid().to("xla"), square(), ("x", "y")).global_tensor
    modules = check_gradient(with_saved_tensors_on_host, x)
    assert placements(modules) == [2, 2]
    assert spec_of(x.grad) == ("x", "y")


@pytest.mark.long
@gpus
def test_in_a_compiled_graph():
    function = torch.compile(there_and_back, backend="openxla", fullgraph=True)
    assert placements(check_gradient(function, grid().to("xla"))) == [1, 1]


@pytest.mark.long
@gpus
def test_what_is_used_or_held_stays_on_the_device():
    x = grid().to("xla")
    with compiled_modules() as modules:
        held, used = place_to_host(x + 1), place_to_host(x) * 2
        torch_xla.sync()
        assert torch.equal((place_to_device(held) + used).cpu(), 3 * grid() + 1)
    assert placements(modules) == [0, 0]


def blocks(width, depth):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def train(model, optimizer, device):
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.linspace(-1, 1, 64).view(8, 8).to(device)).square().mean().backward()
        optimizer.step()
    torch_xla.sync(wait=True)


@pytest.mark.long
@gpus
def test_a_plan_offloads_what_blocks_keep():
    for how, count in ("auto", 3), ("cheap", 6), ("none", 0):
        reference = blocks(8, 3).insert(0, nn.Linear(8, 8))
        plan = podling.Plan(recompute=how, offload="activations")
        model = podling.parallelize(copy.deepcopy(reference), plan)
        with compiled_modules() as modules:
            for it, device in (model, "xla"), (reference, "cpu"):
                train(it, torch.optim.SGD(it.parameters(), 0.5), device)
        assert placements(modules[-1:]) == [count, count], (how, placements(modules[-1:]))
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


@pytest.mark.long
@gpus
def test_a_plan_keeps_the_optimizers_state_on_the_host():
    reference = blocks(8, 2)
    model = podling.parallelize(copy.deepcopy(reference), podling.Plan(offload="optimizer"))
    ours, theirs = (torch.optim.Adam(it.parameters()) for it in (model, reference))
    with compiled_modules() as modules:
        train(model, ours, "xla")
    # Two moments of four tensors: as results, and from the second step on as arguments too.
    assert [it.count('mhlo.memory_kind = "pinned_host"') for it in modules] == [8, 16]
    train(reference, theirs, "cpu")
    states = [it.state_dict()["state"] for it in (ours, theirs)]
    torch.testing.assert_close(*states, check_device=False)
    ours_doubled, theirs_doubled = (it[0]["exp_avg"] * 2 for it in states)
    torch.testing.assert_close(ours_doubled.cpu(), theirs_doubled)

    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    train(model, ours, "xla")
    train(reference, theirs, "cpu")
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)


@pytest.mark.long
@gpus
def test_gathers_wait_their_turn_only_if_all_would_not_fit():
    for depth, waits in (4, False), (16, True):
        reference, x = blocks(512, depth), torch.ones(2048, 512)
        model = podling.parallelize(copy.deepcopy(reference))
        with compiled_modules() as modules, torch.no_grad():
            torch.testing.assert_close(model(x.to("xla")).cpu(), reference(x))
        assert ("optimization_barrier" in modules[-1]) == waits
