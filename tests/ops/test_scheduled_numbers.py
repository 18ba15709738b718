"""A number that shapes no result may change at each step without a compile."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import assert_parity, compiled_modules, compiles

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


def ids(x, *values):
    return torch.tensor(values).to(x.device)


def ctc(x, blank):
    return F.ctc_loss(x.view(4, 1, 6).log_softmax(2), ids(x, [0, 5]), [4], [2], blank)


def renormed(x, p):
    weight = x.detach().clone()
    return F.embedding(ids(x, 0, 2), weight, max_norm=0.7, norm_type=p), weight


def evaluated(x, eps):
    return F.batch_norm(x, x[0].detach(), x[1].detach().abs(), eps=eps)


def attend(x, scale):
    heads = x.view(1, 2, 4, 3)
    return F.scaled_dot_product_attention(heads, heads.flip(2), heads.sin(), scale=scale)


# Each takes a tensor of shape [4, 6], and the step's number from 1 to 4.
STEPPED = {
    "roll": lambda x, n: (x.roll((n, -2 * n), (0, 1)), x.t().roll(5 * n)),
    "logit": lambda x, n: x.logit(n / 10),
    "histc": lambda x, n: x.detach().histc(5, -n / 7, n / 5),
    "kthvalue": lambda x, n: x.kthvalue(n),
    "narrow_copy": lambda x, n: torch.narrow_copy(x.detach(), 1, -1 - n, 2),
    "layer_norm": lambda x, n: F.layer_norm(x, [6], eps=n / 10),
    "group_norm": lambda x, n: F.group_norm(x, 2, eps=n / 10),
    "rms_norm": lambda x, n: F.rms_norm(x, [6], eps=n / 10),
    "batch_norm": lambda x, n: F.batch_norm(x, None, None, training=True, eps=n / 10),
    "evaluated_batch_norm": lambda x, n: evaluated(x, n / 10),
    "norm": lambda x, n: x.norm(2 + n / 3.5, 1),
    "cdist": lambda x, n: (torch.cdist(x, x.cos(), 2 + n / 3), F.pdist(x, 2 + n / 3)),
    "renorm": lambda x, n: x.renorm(2 + n / 3.5, 0, n / 7),
    "embedding_renorm": lambda x, n: renormed(x, 2 + n / 3),
    "var": lambda x, n: torch.std_mean(x, 1, correction=1 + n / 2),
    "cross_entropy": lambda x, n: F.cross_entropy(
        x, ids(x, 1, 2, 3, 4), ignore_index=n, label_smoothing=n / 10
    ),
    "embedding": lambda x, n: F.embedding(ids(x, 0, 1, 2, 3), x, n - 1),
    "embedding_bag": lambda x, n: F.embedding_bag(ids(x, [0, 1], [2, 3]), x, padding_idx=n - 1),
    "ctc_loss": ctc,
    "avg_pool": lambda x, n: F.avg_pool2d(x[None], 2, divisor_override=n),
    "nonzero_static": lambda x, n: (x > 0).nonzero_static(size=20, fill_value=n),
    "attention": lambda x, n: attend(x, n / 9),
    "quantile": lambda x, n: x.quantile(n / 5, 1),
    "index_fill": lambda x, n: x.index_fill(0, ids(x, 1), n / 10).clamp(-n / 5, n / 5),
}


@pytest.mark.parametrize(
    "name", [it if it == "roll" else pytest.param(it, marks=pytest.mark.long) for it in STEPPED]
)
def test_a_number_that_moves_stops_compiling(name):
    x = (torch.arange(24.0) * 1.7).sin().view(4, 6).requires_grad_()
    counts = []
    for step in range(1, 5):
        assert_parity(STEPPED[name], x, step)
        counts.append(compiles())
    assert counts[-1] == counts[1]


def test_a_shift_that_stays_is_a_static_slice():
    x = torch.arange(35.0).view(5, 7).to("xla")
    with compiled_modules() as modules:
        for _ in range(2):
            assert x.roll(3, 1).roll(-3, 1).equal(x)
    assert len(modules) == 1
    assert "dynamic_slice" not in modules[0]


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: x.kthvalue(n),
        lambda x, n: x.histc(3, 0, n),
        lambda x, n: torch.narrow_copy(x, 0, 5 - n, 1),
    ],
)
def test_a_number_out_of_range_is_refused_after_a_good_one(call):
    x = torch.ones(4).to("xla")
    call(x, 2)
    with pytest.raises(RuntimeError, match=r"out of range|larger than min|exceeds"):
        call(x, -1)


# The windows and formulas of docs/reference/pytorch.md, an offset that leaves its row, and a branch
# in PyTorch's own Python.
STATIC = re.compile(
    r"stride|dilation|kernel_size|fractional_max_pool|local_response_norm|_upsample|grid_sampler"
    r"|linear_cross_entropy.chunked.*ignore_index"
    r"|^(rot90|polygamma|mvlgamma|linalg.matrix_power|dist|renorm|norm|linalg.norm)\b"
)


@pytest.mark.long
def test_no_other_number_in_opinfo_compiles():
    # In a process of its own, because importing OpInfo freezes PyTorch's backend flags.
    command = [sys.executable, "-m", "conformance.static_numbers"]
    found = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True).split()
    assert "rot90[1]" in found
    assert [it for it in found if not STATIC.search(it)] == []
