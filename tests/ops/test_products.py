"""Grouped, int8 and float8 products."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.kernel_checks import either, plain_grouped_product, randn
from support.parity import assert_parity, compiles, no_fallback

CLOSE = {"rtol": 1e-5, "atol": 1e-4}
SIZES = {
    "even": [40, 40, 40, 40],
    "uneven": [3, 0, 101, 56],
    "all in one": [0, 700, 0, 0],
    "few rows": [1, 0, 0, 11],
}


def ends(sizes):
    return torch.tensor(sizes).cumsum(0).int()


@pytest.mark.parametrize("sizes", SIZES.values(), ids=SIZES)
@pytest.mark.parametrize("is_transposed", [False, True])
def test_groups_of_rows(sizes, is_transposed):
    torch.manual_seed(0)

    def product(rows, weights, offsets):
        return torch._grouped_mm(rows, weights.mT if is_transposed else weights, offsets)

    assert_parity(product, randn(sum(sizes), 8), randn(4, 8, 8), ends(sizes), **CLOSE)


@pytest.mark.parametrize("shapes", [[(8, 160), (160, 12)], [(4, 8, 12), (12, 160)]])
def test_groups_of_the_inner_dimension_and_of_columns(shapes):
    torch.manual_seed(0)
    operands = (randn(*shape) for shape in shapes)
    assert_parity(torch._grouped_mm, *operands, ends([4, 0, 100, 56]), **CLOSE)


def test_without_offsets_it_is_a_batched_product():
    assert_parity(torch._grouped_mm, randn(3, 8, 4), randn(3, 4, 8), **CLOSE)


def test_rows_after_the_last_group_give_zeros_and_spread_no_infinity():
    rows, sizes = torch.randn(160, 8), torch.tensor([50, 0, 60, 10])
    rows[120:] = torch.inf
    function = either(
        lambda rows, weights: torch._grouped_mm(rows, weights, ends(sizes.tolist()).to("xla")),
        lambda rows, weights: plain_grouped_product(rows, weights, sizes),
    )
    assert_parity(function, rows.requires_grad_(), randn(4, 8, 8), **CLOSE)


def test_moving_groups_compile_nothing():
    rows, weights = torch.randn(160, 4).to("xla"), torch.randn(2, 4, 4).to("xla")
    torch._grouped_mm(rows, weights, ends([1, 159]).to("xla")).cpu()
    before = compiles()
    torch._grouped_mm(rows, weights, ends([90, 70]).to("xla")).cpu()
    assert compiles() == before


@pytest.mark.parametrize("offsets", [[9, 3], [4, 17]])
def test_bad_offsets_are_refused(offsets):
    operands = torch.ones(16, 4), torch.ones(2, 4, 4), torch.tensor(offsets).int()
    with pytest.raises(RuntimeError, match="offsets must rise"):
        torch._grouped_mm(*(it.to("xla") for it in operands)).cpu()
    torch_xla.sync()


def test_autocast_narrows_a_grouped_product_unless_its_dtype_is_named():
    operands = [it.to("xla") for it in (torch.ones(8, 4), torch.ones(1, 4, 4), ends([8]))]
    with torch.autocast("xla", torch.bfloat16), no_fallback():
        assert torch._grouped_mm(*operands).dtype == torch.bfloat16
        assert torch._grouped_mm(*operands, out_dtype=torch.float32).dtype == torch.float32


def test_integers_are_counted_as_on_other_accelerators():
    experts = torch.tensor([0, 7, 3, 3, 7, 7], dtype=torch.int32)
    with no_fallback():
        counts = experts.to("xla").histc(8, 0, 7).cpu()
    torch.testing.assert_close(counts, experts.bincount().int())


def test_int8_products_are_exact():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-128, 128, (n, 4096), generator=generator).char() for n in (24, 8))
    assert_parity(lambda a, b: torch._int_mm(a, b.T), a, b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("by_rows", [False, True])
def test_float8_products(dtype, by_rows):
    torch.manual_seed(0)
    a, b = (torch.randn(n, 32).to(torch.float8_e4m3fn) for n in (16, 48))
    scales = (torch.rand(16, 1), torch.rand(1, 48)) if by_rows else tuple(torch.rand(2))
    recipe = F.ScalingType.RowWise if by_rows else F.ScalingType.TensorWise

    def on_device(a, b, scale_a, scale_b, bias):
        first = torch._scaled_mm(a, b.T, scale_a, scale_b, bias, out_dtype=dtype)
        second = F.scaled_mm(
            a, b.T, scale_a, recipe, scale_b, recipe, bias=bias, output_dtype=dtype
        )
        return first, second

    def on_cpu(a, b, scale_a, scale_b, bias):
        return ((a.float() @ b.float().T * scale_a * scale_b + bias).to(dtype),) * 2

    assert_parity(either(on_device, on_cpu), a, b, *scales, torch.randn(48).to(dtype))


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn])
@pytest.mark.parametrize("scale", [None, 4.0])
def test_a_float8_result_is_the_cpus(scale, dtype):
    torch.manual_seed(0)
    a, b = (torch.randint(-4, 4, (16, 32)).to(torch.float8_e4m3fn) for _ in range(2))

    def product(a, b, one, scale):
        return torch._scaled_mm(a, b.T, one, one, scale_result=scale, out_dtype=dtype).float()

    assert_parity(product, a, b, torch.tensor(1.0), scale and torch.tensor(scale))


def test_a_number_beyond_float8_becomes_its_largest():
    x = torch.tensor([470, -1e6, torch.inf, torch.nan, 3]).to("xla")
    expected = torch.tensor([448, -448, 448, torch.nan, 3])
    torch.testing.assert_close(x.to(torch.float8_e4m3fn).float().cpu(), expected, equal_nan=True)
