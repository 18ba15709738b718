"""torch_xla.compile, torch_xla.step and eager mode."""

import pytest
import torch

import torch_xla
import torch_xla.core.xla_model as xm
from support.parity import compiles
from torch_xla import experimental
from torch_xla.debug import metrics


def programs():
    """How many have run since the last call."""
    xm.wait_device_ops()
    count = (metrics.metric_data("ExecuteTime") or [0])[0]
    metrics.clear_metrics()
    return count


@pytest.fixture
def x():
    torch_xla.sync()
    programs()
    return torch.arange(3.0).to("xla")


def test_a_step_is_apart_from_what_comes_before_and_runs_its_closures(x):
    seen = []
    y = x + 1
    with torch_xla.step():
        assert programs() == 1
        y = y * 2
        xm.add_step_closure(lambda: seen.append(y.tolist()))
    assert (programs(), seen) == (1, [[2, 4, 6]])


def test_two_optimizers_make_one_graph(x):
    weights = [(x * i).requires_grad_() for i in range(2)]
    optimizers = [torch.optim.SGD([weight], 0.5) for weight in weights]

    @torch_xla.compile(full_graph=True, max_different_graphs=1)
    def step():
        for weight, optimizer in zip(weights, optimizers, strict=True):
            weight.sum().backward()
            optimizer.step()
            optimizer.zero_grad()

    step()
    programs()
    before = compiles()
    step(), step()
    assert (programs(), compiles(), step.__name__) == (2, before, "step")
    assert weights[1].tolist() == [-1.5, -0.5, 0.5]


@pytest.mark.parametrize("cut", [torch.Tensor.tolist, torch.nonzero, lambda _: torch_xla.sync()])
def test_full_graph_raises_at_the_line_that_cuts_and_loses_nothing(x, cut):
    def step():
        cut(x.add_(1))

    with pytest.raises(RuntimeError, match="'my step' has full_graph=True"):
        torch_xla.compile(step, full_graph=True, name="my step")()
    assert x.tolist() == [1, 2, 3]
    torch_xla.compile(step)()
    assert x.tolist() == [2, 3, 4]


def test_a_region_in_a_full_graph_is_part_of_it(x):
    double = torch_xla.compile(lambda t: t * 2)
    with torch_xla.compile(full_graph=True):
        y = double(double(x) + 1)
    assert (programs(), y.tolist()) == (1, [2, 6, 10])


def test_max_different_graphs_counts_shapes_and_not_numbers(x):
    def scale(t, factor):
        return t * factor

    def scale_in_a_block(t, factor):
        with torch_xla.compile(max_different_graphs=2, name="scale"):
            return t * factor

    for run in (torch_xla.compile(scale, max_different_graphs=2), scale_in_a_block):
        for size, factor in [(3, 2.0), (2, 3.0), (3, 4.0), (2, 5.0)]:
            assert run(x[:size].clone(), factor)[1].item() == factor
        with pytest.raises(RuntimeError, match="'scale' has max_different_graphs=2"):
            run(x[:1].clone(), 2.0)
        assert run(x, 2.0).tolist() == [0, 2, 4]


def test_bad_arguments():
    with pytest.raises(ValueError, match="whole number from 1"):
        torch_xla.compile(max_different_graphs=0)
    with pytest.raises(TypeError, match="by keyword"):
        torch_xla.compile(True)


def test_eager_mode_runs_each_op_but_not_those_of_a_compiled_function(x):
    def three_ops():
        return (x * 2 + 1).neg()

    with experimental.eager_mode_context(True):
        assert experimental.is_eager_mode()
        results = [three_ops()]
        assert programs() == 3
        results.append(torch_xla.compile(three_ops, full_graph=True)())
        assert programs() == 1
    results.append(three_ops())
    assert programs() == 0
    assert [result.tolist() for result in results] == [[-1, -3, -5]] * 3
