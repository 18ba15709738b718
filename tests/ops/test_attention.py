"""scaled_dot_product_attention, beyond OpInfo's samples."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.parity import assert_parity, compiled_modules

attention = F.scaled_dot_product_attention
BATCH, HEADS, QUERIES, KEYS, FEATURES = 2, 4, 3, 5, 8


def operands(key_heads=HEADS, dtype=torch.float32):
    """As a model makes them: the heads are split off last, then moved forward."""
    torch.manual_seed(0)
    sizes = [(QUERIES, HEADS), (KEYS, key_heads), (KEYS, key_heads)]
    return [
        torch.randn(BATCH, *size, FEATURES, dtype=dtype).transpose(1, 2).requires_grad_()
        for size in sizes
    ]


def test_heads_can_be_merged_with_a_view():
    assert_parity(lambda *x: attention(*x).transpose(1, 2).view(BATCH, QUERIES, -1), *operands())


@pytest.mark.parametrize("key_heads", [1, 2])
def test_query_heads_share_key_heads(key_heads):
    def attend(q, k, v, bias):
        causal = attention(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)
        return causal, attention(q, k, v, bias, enable_gqa=True)

    assert_parity(attend, *operands(key_heads), torch.randn(1, HEADS, QUERIES, KEYS))


def test_a_query_that_sees_no_key_gives_zeros():
    mask = torch.arange(KEYS) < torch.tensor([[2], [0], [5]])
    assert_parity(attention, *operands(), mask)


def test_a_learned_bias_gets_its_gradient():
    assert_parity(attention, *operands(), torch.randn(QUERIES, KEYS, requires_grad=True))


def test_in_inference_mode():
    assert_parity(torch.inference_mode()(attention), *(x.detach() for x in operands()))


def test_the_math_backend_has_a_second_derivative():
    def slope(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.autograd.grad(attention(q, k, v).square().sum(), q, create_graph=True)

    assert_parity(slope, *operands(dtype=torch.float64))


def test_bfloat16_is_multiplied_unwidened_and_by_head():
    inputs = [x.detach().to("xla").requires_grad_() for x in operands(dtype=torch.bfloat16)]
    with compiled_modules() as modules:
        torch.autograd.grad(attention(*inputs).sum(), inputs)[0].cpu()
    products = [line for line in modules[0].splitlines() if "dot_general" in line]
    assert products
    for line in products:
        assert line.count("xbf16>") == 2
        assert "lhs_batching_dimensions = [0, 1]" in line


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attn_mask": torch.ones(QUERIES, KEYS, dtype=torch.int64)}, "attn_mask dtype"),
        ({"attn_mask": torch.ones(QUERIES, KEYS), "is_causal": True}, "should not be set"),
        ({"attn_mask": torch.ones(QUERIES, KEYS + 1)}, "must match"),
    ],
)
def test_a_bad_mask_is_refused(options, message):
    options = {**options, "attn_mask": options["attn_mask"].to("xla")}
    with pytest.raises(RuntimeError, match=message):
        attention(*(x.to("xla") for x in operands()), **options)
