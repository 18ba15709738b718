"""A number that shapes no result may change at each step without a compile."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import assert_parity, compiles

OPS = {
    "leaky_relu": F.leaky_relu,
    "threshold": lambda x, n: F.threshold(x, n, -n),
    "elu": F.elu,
    "celu": F.celu,
    "hardshrink": F.hardshrink,
    "softshrink": F.softshrink,
    "softplus": lambda x, n: F.softplus(x, n, n / 2),
    "huber_loss": lambda x, n: F.huber_loss(x, x.detach().flip(0), delta=n),
    "smooth_l1_loss": lambda x, n: F.smooth_l1_loss(x, x.detach().flip(0), beta=n),
}


@pytest.mark.parametrize("name", OPS)
def test_forward_and_backward(name):
    torch_xla.sync(wait=True)  # or the first program would hold what earlier tests have left
    x = torch.linspace(-2, 2, 13).requires_grad_()
    assert_parity(OPS[name], x, 0.3)
    before = compiles()
    for number in (0.7, 1.5):
        assert_parity(OPS[name], x, number)
    assert compiles() == before


@pytest.mark.parametrize("name", ["softshrink", "huber_loss", "smooth_l1_loss"])
def test_a_bad_number_is_refused_after_a_good_one(name):
    x = torch.ones(3).to("xla")
    OPS[name](x, 0.5)
    with pytest.raises(RuntimeError, match=r"lambda|negative|non-positive"):
        OPS[name](x, -0.5)
