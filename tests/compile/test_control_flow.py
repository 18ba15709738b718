"""PyTorch's cond, while_loop and scan, and fori_loop, as branches and loops of the program."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.scan import scan

import torch_xla
from support.parity import assert_parity, compiled_modules, no_host_read
from torch_xla.experimental.fori_loop import fori_loop, while_loop

long = pytest.mark.long
pytestmark = pytest.mark.filterwarnings("error:.*runs on the host")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def branch(x, w):
    if not x.is_xla:
        return (x.abs().log() @ w).sin() if x.sum() > 0 else x * 2 + w[0] * 0
    return torch.cond(x.sum() > 0, lambda x: (x.abs().log() @ w).sin(), lambda x: x * 2, (x,))


def repeat(x, w):
    def step(i, y):
        return i + 1, torch.tanh(y @ w) + x

    def goes_on(i, y):
        return i < 13

    carry = x.new_zeros((), dtype=torch.int64), x.new_ones(x.shape)
    if x.is_xla:
        return torch.while_loop(goes_on, step, carry)
    while goes_on(*carry):
        carry = step(*carry)
    return carry


def accumulate(x, w):
    def step(c, row):
        return torch.tanh(c @ w + row), c * row

    if x.is_xla:
        return scan(step, x.new_ones(3), x, reverse=True)
    c, ys = x.new_ones(3), []
    for row in x.flip(0):
        c, y = step(c, row)
        ys.insert(0, y)
    return c, torch.stack(ys)


@long
@pytest.mark.parametrize(("backend", "rows"), [(None, 4), ("inductor", 5), ("openxla", 6)])
@pytest.mark.parametrize(
    ("function", "op"), [(branch, "if"), (repeat, "while"), (accumulate, "while")]
)
def test_values_and_gradients_without_a_read(function, op, backend, rows):
    if (function, backend) == (repeat, "openxla"):
        pytest.skip("AOTAutograd cannot trace the backward pass of a while_loop on xla")
    compiled = torch.compile(function, backend=backend, fullgraph=True) if backend else function

    def run(x, w):
        if not x.is_xla:
            return function(x, w)
        with no_host_read():
            return compiled(x, w)

    with compiled_modules() as modules:
        for sign in (1, -1):
            x, w = sign * torch.rand(rows, 3), torch.randn(3, 3) / 2
            assert_parity(run, x.requires_grad_(), w.requires_grad_())
    assert f"stablehlo.{op}" in "".join(modules)


def test_a_branch_that_is_not_taken_checks_writes_and_draws_nothing():
    table, log = torch.arange(3.0).to("xla"), torch.zeros(1).to("xla")

    def look_up(i):
        log.add_(1)
        return (table.index_select(0, i),)

    def guarded(index, limit):
        i = torch.tensor([index]).to("xla")
        return torch.ops.higher_order.cond(i < limit, look_up, lambda i: (-log,), (i,))[0]

    with no_host_read():
        found = guarded(2, 3), guarded(7, 3)
    assert [it.item() for it in (*found, log)] == [2, -1, 1]
    with pytest.raises((IndexError, RuntimeError), match="ind"):
        guarded(7, 9).item()


@long
def test_a_bad_index_ends_a_loop_that_never_would():
    table, i = torch.zeros(3).to("xla"), torch.tensor(0).to("xla")
    with pytest.raises(IndexError):
        while_loop(lambda i: table[i] == 0, lambda i: (i + 1,), (i,))[0].item()


@long
def test_each_round_draws_anew_and_its_gradient_the_same():
    x = torch.ones(256).to("xla").requires_grad_()
    rounds = torch.tensor(3).to("xla")
    with torch.autocast("xla"):
        _, y = fori_loop(0, rounds, F.dropout, x)
    y.sum().backward()
    assert set(y.tolist()) == {0, 8}
    assert 16 < y.count_nonzero().item() < 56
    assert x.grad.tolist() == y.tolist() != fori_loop(0, rounds, F.dropout, x)[1].tolist()


@pytest.mark.parametrize(
    "bound", [int, pytest.param(lambda it: torch.tensor(it).to("xla"), marks=long)]
)
def test_fori_loop(bound):
    for upper in (2, 7):
        x = torch.ones(2).to("xla").requires_grad_()
        with no_host_read():
            left, a, b = fori_loop(bound(2), bound(upper), lambda a, b: (a + b, b * 2), x, x)
            a.sum().backward()
        power = 2 ** (upper - 2)
        assert (left.item(), a.tolist(), b.tolist(), x.grad.tolist()) == (0, *[[power] * 2] * 3)


@long
def test_a_body_that_reads_runs_on_the_host_with_a_warning():
    x = torch.ones(2).to("xla")
    with pytest.warns(UserWarning, match="while_loop runs on the host.*reads"):
        (y,) = while_loop(lambda x: x.sum() < 9, lambda x: (x + x[0].item(),), (x,))
    assert y.tolist() == [8, 8]
    torch_xla.sync()
