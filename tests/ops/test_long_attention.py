"""scaled_dot_product_attention at lengths where it works in blocks."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from support.parity import assert_parity, compiled_modules, no_fallback

pytestmark = pytest.mark.long
attention = F.scaled_dot_product_attention
QUERIES, KEYS = 2100, 2050  # neither is a whole number of blocks


def operands(batch=(1,), heads=(2, 2), features=(4, 4), lengths=(QUERIES, KEYS), dtype=None):
    torch.manual_seed(0)
    sizes = zip(lengths + lengths[1:], heads + heads[1:], features[:1] + features, strict=True)
    return [
        torch.randn(*batch, *size, dtype=dtype or torch.float64).transpose(-2, -3).requires_grad_()
        for size in sizes
    ]


def assert_parity_in_blocks(function, *inputs, **tolerances):
    with compiled_modules() as modules:
        assert_parity(function, *inputs, **tolerances)
    assert any("stablehlo.while" in module for module in modules)
    whole = f"{inputs[0].size(-2)}x{inputs[1].size(-2)}x"
    assert not any(whole in line for m in modules for line in m.splitlines() if "dot_gen" in line)


@pytest.mark.parametrize("lengths", [(QUERIES, KEYS), (600, 7000)])
def test_causal_with_shared_keys(lengths):
    def attend(*x):
        output = attention(*x, is_causal=True, scale=0.3, enable_gqa=True)
        return output.transpose(1, 2).view(1, lengths[0], -1)

    assert_parity_in_blocks(attend, *operands(heads=(4, 2), lengths=lengths))


def test_a_boolean_mask_with_queries_that_see_nothing():
    mask = torch.rand(QUERIES, KEYS, generator=torch.Generator().manual_seed(0)) < 0.5
    mask[[0, 1900, 2099]] = False
    assert_parity_in_blocks(attention, *operands(dtype=torch.float32), mask)


def test_an_expanded_padding_mask_is_not_written_out():
    def attend(q, k, v, padding):
        return attention(q, k, v, padding.expand(2, 1, QUERIES, KEYS))

    padding = torch.arange(KEYS) < torch.tensor([100, KEYS]).view(2, 1, 1, 1)
    with compiled_modules() as modules:
        assert_parity(attend, *operands((2,), (1, 1)), padding)
    assert not any(f"{QUERIES}x{KEYS}" in module for module in modules)


@pytest.mark.parametrize("shape", [(QUERIES, KEYS), (2, 1, KEYS)])
def test_a_learned_bias_with_three_dimensions_and_wider_values(shape):
    inputs = operands(batch=(), features=(4, 6))
    bias = torch.randn(shape, dtype=torch.float64, requires_grad=True)
    assert_parity_in_blocks(attention, *inputs, bias)


def results(function, inputs, device, dtype=None):
    inputs = [x.detach().to(device, dtype).requires_grad_() for x in inputs]
    output = function(*inputs)
    seed = torch.linspace(-1, 2, output.size(-1)).to(output).expand_as(output)
    return [x.cpu().double() for x in (output, *torch.autograd.grad(output, inputs, seed))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_come_within_rounding_of_the_exact_result(dtype):
    inputs = operands(dtype=dtype)
    with no_fallback(), compiled_modules() as modules:
        actual = results(attention, inputs, "xla")
    for got, exact in zip(actual, results(attention, inputs, "cpu", torch.float64), strict=True):
        assert (got - exact).norm() <= torch.finfo(dtype).eps * exact.norm()
    products = [line for line in modules[0].splitlines() if "dot_general" in line]
    assert products
    assert all(line.count("f16>") == 2 for line in products)
    assert "f64" not in modules[0]


def test_dropout_has_one_mask_in_both_passes():
    def attend(*x):
        torch.manual_seed(1)
        return attention(*x, dropout_p=0.25, is_causal=True)

    # With the identity for values, the output is the weights after dropout.
    inputs = q, k, _ = operands(lengths=(8200, 512))
    identity = torch.eye(512, dtype=torch.float64).expand(1, 2, -1, -1)
    with torch.no_grad():
        kept = attend(*(x.to("xla") for x in (q, k, identity))).cpu() != 0
    coins = kept[0, :, 512:8192].double()
    assert coins.mean() == pytest.approx(0.75, abs=1e-3)
    for a, b in [coins, (coins[:, 256:], coins[:, :-256]), (coins[..., 1:], coins[..., :-1])]:
        assert (a * b).mean() == pytest.approx(0.75**2, abs=2e-3)

    def by_hand(q, k, v):
        future = torch.ones(8200, 512, dtype=torch.bool).triu(1)
        return (q @ k.mT / 2).masked_fill(future, -torch.inf).softmax(-1) * kept / 0.75 @ v

    with no_fallback():
        actual = results(lambda *x: checkpoint(attend, *x, use_reentrant=False), inputs, "xla")
    torch.testing.assert_close(actual, results(by_hand, inputs, "cpu"))


def test_each_call_drops_other_weights():
    inputs = [x.detach().to("xla") for x in operands(heads=(1, 1), dtype=torch.float32)]
    first, second, nothing = [attention(*inputs, dropout_p=p).cpu() for p in (0.5, 0.5, 1)]
    assert not torch.equal(first, second)
    assert not nothing.any()


def test_short_lengths_and_the_math_backend_keep_the_plain_form():
    short, long = (
        [x.detach().to("xla") for x in operands(heads=(1, 1), lengths=(n, n))] for n in (1024, 2048)
    )
    with compiled_modules() as modules:
        attention(*short).cpu()
        with sdpa_kernel(SDPBackend.MATH):
            attention(*long).cpu()
        attention(*long).cpu()
    assert ["stablehlo.while" in module for module in modules] == [False, False, True]


def test_under_torch_compile():
    def attend(*x):
        function = torch.compile(attention, backend="openxla") if x[0].is_xla else attention
        return function(*x, enable_gqa=True)

    assert_parity_in_blocks(attend, *operands(heads=(2, 1)))


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        ((QUERIES, KEYS + 1), {}, "must match"),
        ((QUERIES, KEYS), {"is_causal": True}, "should not be set"),
        ((1, KEYS), {"dropout_p": 2.0}, "between 0 and 1"),
    ],
)
def test_a_bad_call_is_refused(mask, options, message):
    inputs = [x.to("xla") for x in (*operands(dtype=torch.float32), torch.zeros(mask))]
    with pytest.raises(RuntimeError, match=message):
        attention(*inputs, **options)
