"""A TPU's kernels, interpreted on the CPU, against the formulas that the portable forms follow."""

import functools

import pytest
import torch
import torch.nn.functional as F

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling.compile.jax import kernels
from podling.compile.jax.targets import Target
from support.jobs import Job
from support.kernel_checks import (
    either,
    kernel_taken,
    plain_attention,
    plain_grouped_product,
    randn,
    visibility,
)
from support.parity import assert_parity, compiled_modules
from torch_xla.debug import metrics
from torch_xla.experimental.custom_kernel import flash_attention, gmm
from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention

one = Job(__file__, "spmd", 1, PODLING_INTERPRET_KERNELS=1)
four = Job(__file__, "spmd", 4, PODLING_INTERPRET_KERNELS=1)

FEATURES = 64
SCALE = FEATURES**-0.5
ATTENTION = torch.ops.podling.attention


def operands(batch=2, heads=2, key_heads=2, queries=256, keys=256, features=FEATURES, **options):
    torch.manual_seed(0)
    sizes = (heads, queries), (key_heads, keys), (key_heads, keys)
    return [randn(batch, *size, features, **options) for size in sizes]


def documents(batch, length):
    return (torch.arange(length) + 37 * torch.arange(batch)[:, None]) // 100


def padding(batch, length):
    """On the left, so that causal queries there see nothing."""
    return (torch.arange(length) >= 50 * torch.arange(batch)[:, None])[:, None, None]


def check(function, visible, q, k, v, *rest, spec=None, scale=SCALE, **tolerances):
    def on_device(*inputs):
        if spec:
            for it in inputs[:3]:
                xs.mark_sharding(it, xs.get_global_mesh(), spec)
        return function(*inputs)

    with kernel_taken("splash_attention"):
        reference = either(on_device, lambda q, k, v, *_: plain_attention(q, k, v, visible, scale))
        assert_parity(reference, q, k, v, *rest, **tolerances)


def causal_with_grouped_keys(batch=2, length=256, spec=None):
    function = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)
    inputs = operands(batch, 8, 4, length, length)
    check(function, visibility(length, length, True), *inputs, spec=spec)


def padded(batch=2, length=256, spec=None):
    mask = padding(batch, length) & visibility(length, length, True)
    check(
        F.scaled_dot_product_attention,
        mask,
        *operands(batch, 4, 4, length, length),
        mask,
        spec=spec,
    )


def packed_in_a_window(batch=2, length=256, spec=None):
    ids = documents(batch, length)
    check(
        lambda q, k, v, ids: ATTENTION(q, k, v, None, ids, ids, True, 70)[0],
        visibility(length, length, True, 70, (ids, ids)),
        *operands(batch, 4, 4, length, length),
        ids,
        spec=spec,
    )


@one
def test_causal_with_grouped_keys():
    causal_with_grouped_keys()


@one
def test_a_padding_mask():
    padded()


@one
def test_packed_sequences_in_a_window():
    packed_in_a_window()


@one
def test_other_lengths_and_head_sizes():
    q, k, _ = operands(queries=128, keys=640, features=40)
    check(F.scaled_dot_product_attention, None, q, k, randn(2, 2, 640, 24), scale=40**-0.5)


@one
def test_queries_that_see_nothing():
    ids = documents(2, 256), documents(2, 128)
    check(
        lambda q, k, v, *ids: ATTENTION(q, k, v, None, *ids)[0],
        visibility(256, 128, segments=ids),
        *operands(keys=128),
        *ids,
    )


@one
def test_bfloat16():
    function = functools.partial(F.scaled_dot_product_attention, is_causal=True)
    inputs = operands(dtype=torch.bfloat16)
    # The weights are rounded to 8 bits before they meet operands of up to 4.
    check(function, visibility(256, 256, True), *inputs, atol=2**-6, rtol=2**-6)


@one
def test_torch_xla_s_names_take_the_kernel():
    visible = visibility(128, 128, True)
    inputs = operands(queries=128, keys=128)
    check(lambda *it: flash_attention(*it, True, sm_scale=0.1), visible, *inputs, scale=0.1)
    config = SplashAttentionConfig().to_json()
    check(lambda q, *it: splash_attention(q * SCALE, *it, config), visible, *inputs)


def soft_capped(mesh=None):
    config = SplashAttentionConfig(
        mesh=str(mesh), attentiontype_local_sliding=True, slide_window_size=30
    )
    ids = documents(4, 128)
    visible = visibility(128, 128, True, 31, (ids, ids))
    function = either(
        lambda q, k, v, ids: splash_attention(q * SCALE, k, v, config.to_json(), ids, True, 2.0),
        lambda q, k, v, _: plain_attention(q, k, v, visible, SCALE, soft_cap=2.0),
    )
    with compiled_modules() as modules:
        assert_parity(function, *operands(4, 2, 1, 128, 128), ids)
    assert any("call @jax_" in it for it in modules)


@one
def test_a_soft_cap():
    soft_capped()


@one
def test_a_declined_call_gets_the_portable_form():
    before = metrics.counter_value("Kernel:splash_attention")
    assert_parity(F.scaled_dot_product_attention, *operands(queries=100, keys=100))
    assert_parity(F.scaled_dot_product_attention, *operands(), torch.randn(2, 2, 256, 256))
    assert metrics.counter_value("Kernel:splash_attention") == before


@one
def test_grouped_products():
    def grouped_mm(lhs, rhs, sizes):
        return torch._grouped_mm(lhs, rhs, sizes.cumsum(0, dtype=torch.int32))

    for function, rows, sizes in (
        (grouped_mm, 384, [130, 0, 200, 54]),
        (gmm, 200, [0, 20, 150, 0]),  # which leave rows over
    ):
        inputs = randn(rows, 32), randn(4, 32, 48), torch.tensor(sizes)
        with kernel_taken("megablox"):
            # Sums of 200 products in float32, in another order.
            assert_parity(either(function, plain_grouped_product), *inputs, atol=5e-5, rtol=1e-5)


def split(cases, spec, shape=(4,), batch=1, length=128):
    xr.use_spmd()
    xs.set_global_mesh(xs.Mesh(range(4), shape))
    for case in cases:
        case(batch, length, spec)


CASES = causal_with_grouped_keys, padded, packed_in_a_window


@four
def test_split_by_batch():
    split(CASES, (0, None, None, None), batch=4)


@four
def test_split_by_heads():
    split(CASES, (None, 0, None, None), batch=2)


@four
def test_split_by_sequence():
    split(CASES, (None, None, 0, None), batch=2, length=512)


@four
def test_split_by_batch_and_heads():
    split(CASES[-1:], (0, 1, None, None), (2, 2), batch=2, length=256)


@four
def test_a_soft_cap_on_shards():
    xr.use_spmd()
    soft_capped(xs.Mesh(range(4), (2, 2), ("data", "fsdp")))


@pytest.mark.parametrize(
    ("kind", "queries", "keys", "window", "masks"),
    [
        ("TPU v5 lite", 1024, 1536, 0, 0),  # keys that no query sees
        ("TPU v5 lite", 1536, 640, 100, 0),  # blocks of queries that see nothing
        ("TPU v5 lite", 1024, 1024, 300, 1),
        pytest.param("TPU v5 lite", 1024, 1024, 0, 2, marks=pytest.mark.long),
        pytest.param("TPU v6 lite", 2048, 2048, 0, 0, marks=pytest.mark.long),
        ("TPU v6 lite", 1280, 1280, 200, 0),
    ],
)
def test_each_generation_s_blocks(kind, queries, keys, window, masks):
    """The functions that the engine is given, on lengths of several blocks."""
    q, k, v = operands(max(masks, 1), 2, 1, queries, keys)
    visible = visibility(queries, keys, True, window)
    extra = []
    if masks:
        extra = [(torch.rand(masks, 1, queries, keys) < 0.8) & (torch.arange(keys) >= 600)]
        visible = visible & extra[0]
    options = {"causal": 1, "window": window, "mask": int(masks > 0), "scale": SCALE}

    def run(name, *tensors):
        types = [("i1" if it.dtype == torch.bool else "f32", it.shape) for it in tensors]
        handle = kernels.export(name, types, options, Target("tpu", kind, True)).define()
        found = torch.ops.podling.call([it.detach().to("xla") for it in tensors], handle)
        return [it.cpu() for it in found]

    sees = visible.any(-1, keepdim=True)
    grad, expected = torch.randn(q.shape) * sees, plain_attention(q, k, v, visible, SCALE)
    output, log_sum = run("attention", q, k, v, *extra)
    assert log_sum.isfinite().all()
    torch.testing.assert_close(output * sees, expected)
    scores = (q @ k.mT * SCALE).masked_fill(~visible, -torch.inf).logsumexp(-1, keepdim=True)
    torch.testing.assert_close(log_sum[..., None].where(sees, 0), scores.where(sees, 0))
    torch.testing.assert_close(
        run("attention_backward", q, k, v, *extra, output * sees, log_sum, grad),
        torch.autograd.grad(expected, (q, k, v), grad),
    )
