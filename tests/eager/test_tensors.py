"""Aliasing, layouts and dtypes behave as they do on the CPU."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from support.parity import assert_parity, no_fallback


def grid():
    return torch.arange(12.0).view(3, 4)


def write_between_cuts(x):
    column, flat = x[:, 1], x.view(-1)
    torch_xla.sync()
    column.mul_(-2)
    torch_xla.sync()
    flat[5:7] = 0.5
    return column, flat


def as_strided_past_its_view(x):
    last_row = x[2]
    last_row.as_strided((2, 2), (4, 1), 0).zero_()
    return last_row.as_strided((2,), (2,))


def views_as_index_source_and_out(x):
    rows = torch.tensor([9, 2, 0, 9], device=x.device)[1:3]
    x[:, :2].index_add_(0, rows, x.clone()[:2, 2:])
    out = x.new_zeros(3, 4)
    torch.index_select(x, 0, rows, out=out[1:])
    return out


def resized(x):
    tail = x[2]
    x.resize_(4, 4)[3] = -1
    return tail.resize_(2, 3), x.clone().resize_(5)


def resized_by_out(x):
    return torch.mul(x.t(), 2, out=x.new_empty(0))


def set_to_another(x):
    other = x + 1
    other.set_(x[1:]).add_(100)
    assert other.is_set_to(x[1:])
    return other, x.clone().set_()


def data_assigned(x):
    holder = x.new_zeros(2)
    holder.data = x.t()
    holder.data[0].neg_()
    return holder


def a_clone_keeps_the_old_values(x):
    before = x.clone()
    x.mul_(3)
    torch_xla.sync()
    return before, x * 3


def the_same_ops_on_other_operands(x):
    a, b = x + 1, x + 20
    results = []
    for left, right in ((a, b), (b, a), (a, a)):
        torch_xla.sync()
        results += [a * 2, b * 2, left - right]
    return results


def written_under_inference_mode(x):
    with torch.inference_mode():
        y = x * 2
        y[1:].t().add_(1)
        x[0] = y[2]
    assert y.is_inference()
    return y


def empty_tensors(x):
    nothing = x[:0]
    nothing.add_(1)
    return nothing.sum(), torch.cat([nothing, x]), x[:, :0] @ nothing, nothing.double()


def counted_booleans(x):
    return (x > 4).cumsum(1), (x > 4).sum()


def float64_precision(x):
    return (x.double() + 2.0**-40 - x.double()) * 2.0**40


def conjugate_and_negative_views(x):
    z = torch.view_as_complex(x.view(3, 2, 2))
    z.conj()[0].mul_(1j)
    z.conj().imag[1].add_(5)
    return z.conj() * z, z.conj().imag, z.mH.resolve_conj()


def channels_last(x):
    images = x.view(1, 3, 2, 2).contiguous(memory_format=torch.channels_last)
    images[:, 1].zero_()
    return (
        images.relu(),
        F.conv2d(images, x.view(4, 3, 1, 1)),
        images.half(),
        images[..., 1:].clone(),
    )


@pytest.mark.parametrize(
    "program",
    [
        write_between_cuts,
        as_strided_past_its_view,
        views_as_index_source_and_out,
        resized,
        resized_by_out,
        set_to_another,
        data_assigned,
        a_clone_keeps_the_old_values,
        the_same_ops_on_other_operands,
        written_under_inference_mode,
        empty_tensors,
        counted_booleans,
        float64_precision,
        conjugate_and_negative_views,
        channels_last,
    ],
)
@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
def test_program(program):
    assert_parity(program, grid())
    with no_fallback():
        actual, expected = (program(grid().to(device)) for device in ("xla", "cpu"))
    torch.testing.assert_close(actual, expected, check_device=False, check_stride=True)


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (lambda x: x[0].expand(2, 4).add_(1), "more than one element"),
        (lambda x: x[0].expand(2, 4).copy_(x[1:]), "more than one element"),
        (lambda x: x[1:].add_(x[:2]), "single memory location"),
        (lambda x: x[1:].copy_(x[:2]), "single memory location"),
        (lambda x: x[0].add_(x + 1), "broadcast shape"),
        (lambda x: x.as_strided((4, 4), (4, 1)), "out of bounds"),
        (lambda x: x.t().view(-1), "view size is not compatible"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "xla"])
def test_a_refused_write_changes_nothing(write, complaint, device):
    x = grid().to(device)
    with pytest.raises(RuntimeError, match=complaint):
        write(x)
    assert x.tolist() == grid().tolist()


def test_the_host_and_the_device_share_no_memory():
    source = grid()
    x = source.to("xla")
    source.zero_()
    x.cpu().zero_()
    x.numpy(force=True)[:] = 0
    assert x.tolist() == grid().tolist()


def test_printing_and_python_numbers():
    x = grid().to("xla").requires_grad_()
    assert repr(x[1, 1:3]) == "tensor([5., 6.], device='xla:0', grad_fn=<SliceBackward0>)"
    assert repr(x.detach()[:0]) == "tensor([], device='xla:0', size=(0, 4))"
    value = x.detach()[1, 1]
    assert (f"{value:.1f}", int(value), bool(value), range(9)[value.long()]) == ("5.0", 5, True, 5)
    assert torch.tensor([2**62 + 1]).to("xla").item() == 2**62 + 1
    assert torch.tensor(1 + 2j).to("xla").conj().item() == 1 - 2j


def test_the_device_as_a_context():
    with no_fallback(), torch.device("xla"):
        layer = nn.Linear(4, 2)
        output = layer(torch.tensor([[1.0, 2.0, 3.0, 4.0]]) + torch.arange(4))
        twin = copy.deepcopy(layer)
        assert "device='xla:0'" in repr(output)
    assert output.is_xla
    assert twin.weight.is_xla
    torch.testing.assert_close(output.cpu(), twin.cpu()(torch.tensor([[1.0, 3.0, 5.0, 7.0]])))


def test_the_device_module():
    assert torch.get_device_module("xla") is torch.xla
    last = torch.xla.device_count() - 1
    with torch.xla.device(last):
        x = torch.ones(2, device="xla")
    assert (x.device.index, torch.xla.current_device()) == (last, 0)
    assert (x.to("xla:0") + 1).tolist() == [2, 2]

    states = torch.xla.get_rng_state_all()
    first = torch.rand(3, device=x.device).tolist()
    torch.xla.set_rng_state_all(states)
    assert torch.rand(3, device=x.device).tolist() == first


def test_moving_a_module_keeps_ties_and_an_earlier_optimizer():
    def train(device):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        model[2].weight = model[0].weight
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        model(grid()).sum().backward()
        model.to(device, torch.float64)
        model(grid().to(device, torch.float64)).square().sum().backward()
        optimizer.step()
        assert model.cpu()[2].weight is model[0].weight
        return model.state_dict()

    with no_fallback():
        torch.testing.assert_close(train("xla"), train("cpu"))
