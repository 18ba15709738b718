"""`place_to_host` and `place_to_device`, on the CPU and on a stand-in for four GPUs."""

import pytest
import torch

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
