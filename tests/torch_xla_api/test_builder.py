"""XLA's builder: indexing, windows, sorting, and computations that are built step by step."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as xor
from support.parity import no_fallback

pytestmark = pytest.mark.long


@pytest.fixture(autouse=True)
def seeded():
    pytest.importorskip("jax")
    torch.manual_seed(0)


def check(opfn, expected, *inputs):
    with no_fallback():
        found = xor.register("op", opfn)(*(it.to("xla") for it in inputs))
    torch.testing.assert_close(found, expected, check_device=False)


def test_gather_and_scatter():
    x, rows, updates = torch.randn(5, 3), torch.tensor([4, 0, 4]), torch.randn(3, 3)
    check(lambda x, i: x.gather(i, [1], [0], [0], 1), x[rows], x, rows)
    points = torch.tensor([[4, 0, 1], [2, 1, 0]])
    check(lambda x, i: x.gather(i, [], [0, 1], [0, 1], 0), x[points[0], points[1]], x, points)

    def scatter(x, i, updates):
        return x.scatter(i, updates, lambda a, b: a.max(b), [1], [0], [0], 1)

    expected = x.scatter_reduce(0, rows[:, None].expand(3, 3), updates, "amax")
    check(scatter, expected, x, rows, updates)
    found = xor.register("op", scatter)(
        x.to("xla").requires_grad_(), rows.to("xla"), x[:3].to("xla")
    )
    with pytest.raises(RuntimeError, match="scatter has no gradient"):
        found.sum().backward()


def test_sort_and_map():
    x, order = torch.randn(3, 50), torch.arange(50).repeat(3, 1)
    expected = x.square().argsort(descending=True)

    def by_size(x, order):
        return xb.Op.sort([x, order], lambda a, b, *_: a * a > b * b, is_stable=True)

    check(by_size, [x.gather(1, expected), expected], x, order)
    check(lambda x: xb.Op.sort([x], lambda a, b: a < b, dimension=0), x.sort(0).values, x)
    check(lambda x: xb.Op.map([x, x], lambda a, b: a.sin() * b, [0, 1]), x.sin() * x, x)


def test_convolutions():
    x, w, pads = torch.randn(2, 4, 7, 7), torch.randn(6, 4, 3, 3), [(1, 1), (2, 2)]
    check(lambda x, w: x.conv(w, [1, 1], padding="same"), F.conv2d(x, w, padding=1), x, w)
    padded = F.conv2d(x, w, None, 2, (1, 2))
    check(lambda x, w: x.conv_with_general_padding(w, [2, 2], pads), padded, x, w)
    nhwc, hwio = x.permute(0, 2, 3, 1), w.permute(2, 3, 1, 0)
    dims = 0, 3, 2, 3, 0, 1, [1, 2], [0, 1], [2, 3]
    check(lambda x, w: x.conv_general(w, [2, 2], pads, *dims), padded, nhwc, hwio)
    same = F.conv2d(x, w, padding=1)
    check(lambda x, w: x.conv_with_general_dimensions(w, [1, 1], *dims, "same"), same, nhwc, hwio)
    dilated = F.conv2d(x, w, None, 1, (1, 2), 2)
    check(
        lambda x, w: x.conv_general_dilated(w, [1, 1], pads, [], [2, 2], *dims), dilated, nhwc, hwio
    )


def test_pooling_and_its_gradient():
    x, window = torch.randn(1, 2, 4, 6, requires_grad=True), [1, 1, 2, 2]
    pooled = F.max_pool2d(x, 2)
    check(lambda x: x.max_pool(window, window, 0, 1, [2, 3]), pooled, x)

    def gradient(x, source):
        zero = xb.Op.zero(x.builder())
        return x.select_and_scatter(
            source, zero, window, window, lambda a, b: a >= b, lambda a, b: a + b
        )

    source = torch.randn_like(pooled)
    check(gradient, torch.autograd.grad(pooled, x, source)[0], x.detach(), source)


def test_triangular_solve():
    a, b = torch.randn(3, 3) + 4 * torch.eye(3), torch.randn(3, 2)
    check(lambda a, b: a.triangualr_solve(b), a.triu().inverse() @ b, a, b)
    expected = a.tril().T.inverse() @ b
    check(lambda a, b: a.triangualr_solve(b, lower=True, transpose_a=True), expected, a, b)


def test_a_computation_is_built_from_parameters():
    x, count = torch.randn(2, 3), torch.tensor(3)
    builder = xb.create_builder("powers")
    n, p = (xb.mkparam(builder, i, it) for i, it in enumerate(xb.tensor_shape([count, x])))
    one = xb.Op.one(builder, xb.Type.S64)
    test = xb.Op.make_computation("test", lambda i, x: i > i.zeros_like(), [xb.Op.tuple([n, p])])
    state = xb.Op.tuple([n + one, p]).while_loop(test, lambda i, x: (i - i.ones_like(), x + x))
    result = state.get_tuple_element(1).dynamic_reshape([6]).tanh()
    assert result.shape().shape == {"type": "f32", "sizes": (6,)}
    computation = result.build("powers")
    assert "tanh(" in xb.get_computation_hlo(computation)
    (found,) = xb.xla_computation_as_func(computation)([count.to("xla"), x.to("xla")])
    torch.testing.assert_close(found.cpu(), (x * 16).flatten().tanh())
    with pytest.raises(NotImplementedError, match="sizes are fixed"):
        xb.mkshape(xb.Type.F32, [2], [True])


def test_a_size_that_is_set_at_run_time():
    def rows(x, count):
        x = x.set_dimension_size(count, 0)
        assert x.shape().dynamic_dimensions == (True, False)
        x, zero = x.exp() + x, xb.Op.zero(x.builder())
        return xb.Op.tuple(
            [
                x,
                x.get_dimension_size(0),
                x.reduce_all(zero, lambda a, b: a + b),
                x.reduce(zero, lambda a, b: a + b, [1]),
            ]
        )

    builder, x = xb.create_builder("rows"), torch.randn(5, 3)
    shapes = xb.tensor_shape([x, torch.tensor(0)])
    built = rows(*(xb.mkparam(builder, i, it) for i, it in enumerate(shapes))).build("rows")
    for opfn, count in (rows, 2), (rows, 0), (rows, 9), (built, 3):
        y = (x.exp() + x)[:count]
        expected = [y, torch.tensor(len(y), dtype=torch.int32), y.sum(), y.sum(1)]
        check(opfn, expected, x, torch.tensor(count))

    given, count = x.to("xla").requires_grad_(), torch.tensor(2).to("xla")
    xor.register("rows", rows)(given, count)[2].backward()
    torch.testing.assert_close(given.grad.cpu(), F.pad(x[:2].exp() + 1, (0, 0, 0, 3)))
    with pytest.raises(NotImplementedError, match=r"Op\.rev: only element-wise"):
        xor.register("rev", lambda x, n: x.set_dimension_size(n, 0).rev([0]))(given, count)
    with pytest.raises(ValueError, match="a dimension below 2"):
        xor.register("third", lambda x, n: x.set_dimension_size(n, 2))(given, count)
