import pytest
import torch

from support.parity import no_fallback


def random(*shape, dtype):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def assert_near(actual, expected, tolerance):
    error = (actual.cpu().float() - expected).abs().max()
    assert error <= tolerance * expected.abs().max()


@pytest.mark.parametrize("sizes", [(128, 128, 128, 128), (7, 0, 400, 105)], ids=["even", "uneven"])
def test_grouped_products_and_their_gradients(sizes):
    shapes = (512, 128), (4, 256, 128), (512, 256)
    tensors = [random(*shape, dtype=torch.bfloat16) for shape in shapes]

    def results(product, x, weights, gradient):
        output = product(x.requires_grad_(), weights.requires_grad_().mT)
        return output, *torch.autograd.grad(output, (x, weights), gradient)

    def one_by_one(x, weights):
        return torch.cat([a @ b for a, b in zip(x.split(sizes), weights, strict=True)])

    def grouped(x, weights):
        return torch._grouped_mm(x, weights, torch.tensor(sizes).cumsum(0).int().to("xla"))

    expected = results(one_by_one, *(tensor.float() for tensor in tensors))
    with no_fallback():
        actual = results(grouped, *(tensor.to("xla") for tensor in tensors))
        for ours, theirs in zip(actual, expected, strict=True):
            assert_near(ours, theirs, 1e-2)


def test_int8_products_are_exact():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-128, 128, (n, 2048), generator=generator).char() for n in (64, 96))
    with no_fallback():
        product = torch._int_mm(a.to("xla"), b.to("xla").T).cpu()
    torch.testing.assert_close(product, a.int() @ b.int().T, rtol=0, atol=0)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("by_rows", [False, True], ids=["one scale", "a scale a row"])
def test_float8_products(by_rows, out_dtype):
    a, b = (random(n, 256, dtype=torch.float8_e4m3fn) for n in (64, 128))
    scale_a = torch.linspace(0.5, 2, 64)[:, None] if by_rows else torch.tensor(0.5)
    scale_b = torch.linspace(3, 1, 128)[None] if by_rows else torch.tensor(3.0)
    with no_fallback():
        scales = scale_a.to("xla"), scale_b.to("xla")
        product = torch._scaled_mm(a.to("xla"), b.to("xla").T, *scales, out_dtype=out_dtype)
        assert product.dtype == out_dtype
        # Hopper adds float8 products with fewer bits than float32 has.
        tolerance = 1e-2 if out_dtype == torch.bfloat16 else 2e-3
        assert_near(product, a.float() @ b.float().T * scale_a * scale_b, tolerance)
