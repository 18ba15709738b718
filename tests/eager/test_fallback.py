"""Ops that run on the CPU, and layouts that the device refuses."""

import inspect
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import podling
from torch_xla.debug import metrics

pytestmark = pytest.mark.filterwarnings("ignore::podling.FallbackWarning")


@pytest.fixture
def define(request):
    """Defines an op that has only a CPU kernel, under a name that has not yet warned."""
    space = "".join(c if c.isalnum() else "_" for c in request.node.name)
    library = torch.library.Library(space, "DEF")

    def define(schema, kernel):
        library.define("op" + schema)
        library.impl("op", kernel, "CPU")
        return getattr(torch.ops, space).op

    yield define
    library._destroy()


def count(op):
    return metrics.counter_value(op._qualified_op_name)


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def test_only_the_first_call_warns_and_all_are_counted(define):
    op = define("(Tensor x, int n) -> Tensor", lambda x, n: torch.from_numpy(x.numpy() * n))
    x = torch.arange(3.0).to("xla")
    line = next_line() + 1
    with pytest.warns(podling.FallbackWarning, match="::op ran on the CPU") as caught:
        y = op(op(x + 1, 2), 3)
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, line)]
    assert (y.device, y.tolist(), count(op)) == (x.device, [6, 12, 18], 2)


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_fallback_in_backward_names_the_line_of_backward(define, in_thread):
    op = define("(Tensor x) -> Tensor", torch.neg)
    x = torch.ones(2).to("xla").requires_grad_()
    x.register_hook(op)
    lines = []

    def train():
        lines.append(next_line())
        (x * 2).sum().backward()

    with ThreadPoolExecutor() as pool, pytest.warns(podling.FallbackWarning) as caught:
        pool.submit(train).result() if in_thread else train()
    assert [(warning.filename, warning.lineno) for warning in caught] == [(__file__, lines[0])]
    assert x.grad.tolist() == [-2, -2]


def test_the_warning_can_be_made_an_error(define):
    op = define("(Tensor x) -> Tensor", torch.neg)
    with warnings.catch_warnings():
        warnings.simplefilter("error", podling.FallbackWarning)
        with pytest.raises(podling.FallbackWarning):
            op(torch.ones(1).to("xla"))


def test_writes_reach_views_and_see_aliases(define):
    def kernel(first, others):
        first.add_(1)
        others[0].mul_(10)

    op = define("(Tensor(a!) first, Tensor(b!)[] others) -> ()", kernel)
    x = torch.zeros(2, 2, device="xla")
    op(x[0], [x[:, 0]])
    assert x.tolist() == [[10, 1], [0, 0]]


def test_out_is_resized_and_returned(define):
    op = define(
        "(Tensor x, *, Tensor(a!) out) -> Tensor(a!)", lambda x, *, out: torch.neg(x, out=out)
    )
    out = torch.empty(0, device="xla")
    assert op(torch.arange(6.0).view(2, 3).to("xla").t(), out=out) is out
    assert (out.tolist(), out.stride()) == ([[0, -3], [-1, -4], [-2, -5]], (1, 3))


def test_lists_options_and_numbers(define):
    op = define(
        "(Tensor[] xs, Tensor? extra, str name) -> (Tensor[], int)",
        lambda xs, extra, name: ([x.flip(0) for x in xs], len(name) + (extra is None)),
    )
    (flipped,), number = op([torch.arange(2).to("xla")], None, "abc")
    assert (flipped.is_xla, flipped.tolist(), number) == (True, [1, 0], 4)


def test_a_failing_call_raises_its_own_error_and_writes_nothing(define):
    def kernel(x):
        x.zero_()
        raise ValueError("no such thing")

    op = define("(Tensor(a!) x) -> ()", kernel)
    x = torch.ones(2).to("xla")
    with pytest.raises(ValueError, match="no such thing"):
        op(x)
    assert (x.tolist(), count(op)) == ([1, 1], None)


def test_a_random_op_follows_the_device_generator(define):
    op = define(
        "(Tensor x, Generator? generator=None) -> Tensor",
        lambda x, generator=None: torch.rand(x.shape, generator=generator),
    )
    x = torch.empty(4, device="xla")
    state = torch.xla.get_rng_state()
    first, second = op(x).tolist(), op(x).tolist()
    torch.xla.set_rng_state(state)
    assert op(x).tolist() == first != second


def test_an_aten_op_gives_the_result_of_the_cpu():
    alpha, sample = torch.tensor([[0.5, 2.0, 9.0], [0.1, 3.0, 8.0]])
    out = torch.zeros(3, 2, device="xla")
    before = metrics.counter_value("aten::_standard_gamma_grad") or 0
    torch.ops.aten._standard_gamma_grad.out(alpha.to("xla"), sample.to("xla"), out=out[:, 1])
    assert out.t().tolist() == [[0, 0, 0], torch._standard_gamma_grad(alpha, sample).tolist()]
    assert metrics.counter_value("aten::_standard_gamma_grad") == before + 1


def test_an_op_in_place_on_its_own_operand():
    p = torch.tensor([0.0, 1.0, 1.0]).to("xla")
    before = metrics.counter_value("aten::bernoulli_") or 0
    assert p.bernoulli_(p) is p
    assert p.tolist() == [0, 1, 1]
    assert metrics.counter_value("aten::bernoulli_") == before + 1


def test_a_custom_op_with_a_derivative():
    @torch.library.custom_op("fallback_test::cube", mutates_args=(), device_types="cpu")
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.detach().numpy() ** 3)

    cube.register_autograd(
        lambda context, grad: grad * 3 * context.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = torch.tensor([1.0, 2.0]).to("xla").requires_grad_()
    y = cube(x)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([1, 8], [3, 12])
    assert metrics.counter_value("fallback_test::cube") == 1


def quantize(x):
    return torch.quantize_per_tensor(x, 0.1, 0, torch.qint8)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("layout", "make"),
    [
        ("sparse", lambda: torch.eye(2).to_sparse().to("xla")),
        ("sparse", lambda: torch.eye(2).to_sparse_csr().to("xla")),
        ("sparse", lambda: torch.eye(2).to("xla").to_sparse()),
        ("sparse", lambda: torch.eye(2).to("xla").to_sparse_csr()),
        ("sparse", lambda: torch.eye(2).to("xla").copy_(torch.eye(2).to_sparse())),
        ("sparse", lambda: torch.eye(2).to("xla") @ torch.eye(2).to_sparse()),
        ("sparse", lambda: torch.zeros(2, layout=torch.sparse_coo, device="xla")),
        ("sparse", lambda: torch.sparse_coo_tensor([[0]], [1.0], (2,), device="xla")),
        ("sparse", lambda: torch.sparse_csr_tensor([0, 1], [0], [1.0], (1, 1), device="xla")),
        ("quantized", lambda: quantize(torch.eye(2)).to("xla")),
        ("quantized", lambda: quantize(torch.eye(2).to("xla"))),
        ("quantized", lambda: torch.empty(2, dtype=torch.qint8, device="xla")),
        ("nested", lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).to("xla")),
        (
            "nested",
            lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], device="xla"),
        ),
        ("nested", lambda: torch.nested.as_nested_tensor([torch.ones(2).to("xla")])),
        ("mkldnn", lambda: torch.eye(2).to("xla").to_mkldnn()),
    ],
)
def test_other_layouts_are_refused_by_name(layout, make):
    with pytest.raises(NotImplementedError, match=f"xla device has no {layout} tensors"):
        make()


def test_a_fallback_may_leave_gaps_in_its_result():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(4, 3, generator=generator) for _ in range(2))
    solution = torch.linalg.lstsq(a.to("xla"), b.to("xla"), driver="gels").solution
    torch.testing.assert_close(solution.cpu(), torch.linalg.lstsq(a, b, driver="gels").solution)
