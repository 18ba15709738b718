"""Special functions over their whole range, transforms and distances."""

import functools
import math

import pytest
import torch
from torch import special

from support.parity import assert_parity, no_fallback

ORDINARY = torch.cat([torch.logspace(-12, 0, 25), torch.linspace(1, 30, 59)]).tolist()
EDGES = [0, -0.5, -3, -25, 80, 1e4, math.inf, -math.inf, math.nan]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "name",
    [
        "bessel_j0",
        "bessel_j1",
        "bessel_y0",
        "bessel_y1",
        "erfcx",
        "i0",
        "i0e",
        "i1",
        "i1e",
        "log_ndtr",
        "modified_bessel_k0",
        "modified_bessel_k1",
        "scaled_modified_bessel_k0",
        "scaled_modified_bessel_k1",
        "spherical_bessel_j0",
    ],
)
def test_a_special_function_from_tiny_to_infinite_arguments(name, dtype):
    on_cpu = special.bessel_j0(torch.tensor(5.5, dtype=torch.float64)).item()
    is_cpu_off = abs(on_cpu - -0.006843869417819) > 1e-12  # the tabulated value
    if is_cpu_off and dtype == torch.float64 and name in ("bessel_j0", "bessel_y1"):
        pytest.skip("this torch's own Bessel functions are wrong from the seventh decimal")
    assert_parity(getattr(special, name), torch.tensor(ORDINARY + EDGES, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_quantiles_keep_their_digits_in_the_tails(dtype):
    small = torch.logspace(-35, -0.1, 80, dtype=dtype)
    p = torch.cat([small, 1 - small, torch.tensor([0, 0.5, -0.1, 1.1, math.nan])])
    assert_parity(lambda p: (special.ndtri(p), p.erfinv(), (-p).erfinv()), p)


@pytest.mark.parametrize("name", [name for name in dir(special) if "_polynomial_" in name])
def test_a_polynomials_degree_is_truncated(name):
    x = torch.tensor([-2, -1, 0, 0.3, 1, 1.5], dtype=torch.float64).unsqueeze(1)
    degrees = torch.tensor([-2, -0.5, 0, 1, 2.7, 9, 30, math.inf, math.nan], dtype=torch.float64)
    assert_parity(getattr(special, name), x, degrees)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_frexp_takes_subnormal_numbers_apart(dtype):
    tiny = torch.finfo(dtype).tiny
    x = torch.tensor([tiny / 4, -3 * tiny / 32, tiny, 0, 6, math.inf], dtype=dtype)
    assert_parity(torch.frexp, x, rtol=0, atol=0)


@pytest.mark.parametrize("norm", ["forward", "ortho"])
def test_transforms_over_more_dimensions_than_xla_takes_at_once(norm):
    def transforms(x):
        dims = (4, 0, 2, 1, 3)
        spectrum = torch.fft.rfftn(x, dim=dims, norm=norm)
        return spectrum, torch.fft.irfftn(spectrum, dim=dims, norm=norm), torch.fft.ifftn(x)

    x = torch.randn(2, 3, 2, 5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert_parity(transforms, x.requires_grad_())


@pytest.mark.parametrize("length", [1, 6, 7])
def test_an_inverse_real_transform_ignores_what_is_not_hermitian(length):
    spectrum = torch.randn(2, 4, dtype=torch.complex64, generator=torch.Generator().manual_seed(0))
    assert_parity(functools.partial(torch.fft.irfft, n=length), spectrum)


@pytest.mark.parametrize("p", [0, 0.5, 1, 1.5, 2, 3, math.inf])
def test_distances_between_equal_rows_have_a_gradient(p):
    x = torch.tensor([[1.0, 2], [1, 2], [1, -1], [4, 5]], requires_grad=True)
    assert_parity(lambda x: (torch.pdist(x, p), torch.cdist(x[:3], x.expand(2, 4, 2), p)), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logcumsumexp_keeps_its_dtype_and_takes_infinities(dtype):
    x = torch.tensor([-math.inf, -math.inf, 0.5, -2, 1, 200, 199, math.inf, math.inf], dtype=dtype)
    assert_parity(lambda x: x.logcumsumexp(0), x)


def test_equal_compares_shapes_and_promoted_values():
    x = torch.tensor([1.0, 2.0]).to("xla")
    with no_fallback():
        assert torch.equal(x, x.long())
        assert torch.equal(x[:0], x[:0])
        assert not torch.equal(x, x[None])
        assert not torch.equal(x, x.flip(0))
        assert not torch.equal(x * math.nan, x * math.nan)
