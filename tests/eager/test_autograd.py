import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import torch_xla
from support.parity import assert_parity, no_fallback


def leaf():
    return torch.linspace(-1, 2, 12).view(3, 4).requires_grad_()


def written_through_views(x):
    y = x.clone()
    y[:, 1].mul_(x[:, 0])
    y.t()[2:].tanh_()
    return y, y.diagonal()


def written_through_as_strided(x):
    y = x * 2
    y.as_strided((2, 2), (5, 1), 1).mul_(3)
    return y


def overlapping_windows(x):
    return x.as_strided((3, 3), (2, 1), 2) ** 2, x.unfold(1, 2, 1)


def gradient_penalty(x):
    (slope,) = torch.autograd.grad((x @ x.t()).tanh().sum(), x, create_graph=True)
    return slope.square().sum()


def hooked(x):
    y = x.exp()
    y.register_hook(lambda grad: grad * grad.sum().item())
    return y * 2


def saved_on_the_cpu(x):
    with torch.autograd.graph.save_on_cpu():
        return x.t().sin() * x.t()


def complex_valued(x):
    z = torch.view_as_complex(x.view(6, 2))
    return (z.conj() * z.exp()).abs()


@pytest.mark.parametrize(
    "program",
    [
        written_through_views,
        written_through_as_strided,
        overlapping_windows,
        gradient_penalty,
        hooked,
        saved_on_the_cpu,
        complex_valued,
    ],
)
def test_gradients(program):
    assert_parity(program, leaf())


def test_forward_mode_and_function_transforms():
    def derivatives(x):
        with forward_ad.dual_level():
            product = forward_ad.make_dual(x, x.cos()) * x.sin()
            tangent = forward_ad.unpack_dual(product).tangent
        return tangent, torch.func.vmap(torch.func.grad(lambda row: row.exp().sum()))(x)

    assert_parity(derivatives, leaf().detach())


def test_gradients_cross_between_devices_and_keep_the_layout():
    x = leaf().detach().t().requires_grad_()
    moved = x.to("xla")
    moved.retain_grad()
    moved.square().cpu().sum().backward()
    torch.testing.assert_close(x.grad, 2 * x, check_stride=True)
    assert moved.grad.is_xla


@pytest.mark.parametrize("as_edge", [False, True])
@pytest.mark.parametrize(("inner", "outer"), [("cpu", "cpu"), ("xla", "cpu"), ("xla", "xla")])
def test_only_a_pass_that_reaches_xla_loses_autograds_threads(inner, outer, as_edge):
    def note(_):
        seen.append((threading.current_thread(), torch.autograd.is_multithreading_enabled()))

    torch.ones(1, device="xla")
    x, seen = leaf(), []
    (hidden := x.to(inner) * 2).register_hook(note)
    loss = hidden.to(outer).sum() + x.to(outer).sum()
    output = torch.autograd.graph.get_gradient_edge(loss) if as_edge else loss
    (gradient,) = torch.autograd.grad([output], x, [torch.ones_like(loss)])
    assert seen == [(threading.current_thread(), inner == "cpu")]
    assert gradient.unique().tolist() == [3]


def test_a_write_to_a_saved_tensor_is_noticed():
    y = leaf().to("xla").exp()
    torch_xla.sync()
    y[0].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_module_hooks():
    def observed(x):
        seen = []
        layer = nn.Tanh()
        layer.register_forward_hook(lambda _, __, output: output * 2)
        layer.register_full_backward_hook(lambda _, grads, __: seen.append(grads[0].clone()))
        x = x.clone().requires_grad_()
        x.register_post_accumulate_grad_hook(lambda tensor: seen.append(tensor.grad + 1))
        layer(x).sum().backward()
        return seen

    assert_parity(observed, leaf().detach())


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_neither_masks_nor_the_stream(reentrant):
    def block(x):
        return F.dropout(F.dropout(x, 0.3).sin(), 0.3) * x

    def run(apply):
        torch.manual_seed(0)
        x = torch.linspace(1, 2, 200).to("xla").requires_grad_()
        y = apply(apply(x))
        torch_xla.sync()
        y.sum().backward()
        return y.cpu(), x.grad.cpu(), torch.rand(4, device="xla").cpu()

    with no_fallback():
        expected = run(block)
        actual = run(lambda x: checkpoint(block, x, use_reentrant=reentrant))
    assert 0 < expected[0].count_nonzero() < 200
    torch.testing.assert_close(actual, expected)
