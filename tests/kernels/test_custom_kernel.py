"""torch_xla.experimental.custom_kernel and splash_attention, on whichever device is there."""

import functools
import traceback

import jax
import jax.numpy as jnp
import pytest
import torch
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import torch_xla
from podling.compile.jax import targets
from support.kernel_checks import either, plain_attention, plain_grouped_product, randn, visibility
from support.parity import assert_parity, compiled_modules, no_fallback, no_host_read
from torch_xla.core.xla_builder import call_jax
from torch_xla.experimental import custom_kernel
from torch_xla.experimental.custom_kernel import make_kernel_from_pallas
from torch_xla.experimental.splash_attention import SplashAttentionConfig, splash_attention

custom_kernel.jax_import_guard()


def elementwise(formula):
    def kernel(*refs):
        refs[-1][...] = formula(*(ref[...] for ref in refs[:-1]))

    def launch(*arrays):
        block = pl.BlockSpec((8, 128), lambda i: (i, 0))
        return pl.pallas_call(
            kernel,
            jax.ShapeDtypeStruct(arrays[0].shape, arrays[0].dtype),
            grid=(len(arrays[0]) // 8,),
            in_specs=[block] * len(arrays),
            out_specs=block,
        )(*arrays)

    return launch


def like_first(x, *_):
    return [(x.shape, x.dtype)]


cube = elementwise(lambda x: x * x * x)
cube_gradient = elementwise(lambda x, grad: 3 * x * x * grad)
cube_with_vjp = jax.custom_vjp(cube)
cube_with_vjp.defvjp(lambda x: (cube(x), x), lambda x, grad: (cube_gradient(x, grad),))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return make_kernel_from_pallas(cube, like_first)(x)

    @staticmethod
    def backward(ctx, grad):
        return make_kernel_from_pallas(cube_gradient, like_first)(*ctx.saved_tensors, grad)


@pytest.mark.parametrize("kernel", [Cube.apply, make_kernel_from_pallas(cube_with_vjp, like_first)])
def test_a_kernel_trains_at_one_program_a_step(kernel):
    def train(device, activation):
        torch.manual_seed(0)
        layer, x = torch.nn.Linear(4, 128).to(device), torch.randn(16, 4).to(device)
        optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
        for _ in range(4):
            activation(layer(x)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch_xla.sync(wait=True)
        return layer.weight.detach()

    with compiled_modules() as modules, no_fallback(), no_host_read():
        weight = train("xla", kernel)
    assert len(modules) == 1
    torch.testing.assert_close(weight.cpu(), train("cpu", lambda x: x**3))


def test_a_tpu_kernel_with_scalars_scratch_and_static_arguments():
    def kernel(order, x, total, last, sums, *, factor):
        @pl.when(pl.program_id(0) == 0)
        def _():
            sums[...] = jnp.zeros_like(sums)

        sums[...] += x[...] * factor
        total[...], last[...] = sums[...], x[...]

    @functools.partial(jax.jit, static_argnames="factor")
    def sum_blocks(x, order, factor):
        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=order.shape,
            in_specs=[pl.BlockSpec((None, 8, 128), lambda i, order: (order[i], 0, 0))],
            out_specs=[pl.BlockSpec((8, 128), lambda *_: (0, 0))] * 2,
            scratch_shapes=[pltpu.VMEM((8, 128), jnp.float32)],
        )
        results = [jax.ShapeDtypeStruct((8, 128), x.dtype)] * 2
        body = functools.partial(kernel, factor=factor)
        return pl.pallas_call(body, results, grid_spec=grid)(order, x)

    wrapped = make_kernel_from_pallas(sum_blocks, lambda x, _: [(x.shape[1:], x.dtype)] * 2)
    function = either(
        functools.partial(wrapped, factor=2.0, static_argnames=["factor"]),
        lambda x, order: (2 * x[order].sum(0), x[order[-1]]),
    )
    assert_parity(function, torch.randn(4, 8, 128), torch.tensor([3, 3, 1]))


def test_a_payload_runs_the_pallas_call_alone():
    x = torch.randn(8, 128)
    payload, tensors = custom_kernel.trace_pallas(
        lambda x, shift: jax.jit(cube)(x + shift), x.to("xla"), 1, static_argnums=[1]
    )
    (found,) = torch_xla._XLAC._xla_tpu_custom_call(tensors, payload, [x.shape], [x.dtype])
    torch.testing.assert_close(found.cpu(), x**3)
    with pytest.raises(ValueError, match="must come from trace_pallas"):
        torch_xla._XLAC._xla_tpu_custom_call(tensors, "{}", [x.shape], [x.dtype])
    with pytest.raises(ValueError, match="makes no pallas_call"):
        custom_kernel.trace_pallas(jnp.sin, *tensors)


def test_a_kernel_that_fails_gives_its_own_error_and_line():
    def faulty(x):
        return x + x[:3]

    x = torch.ones(8, 128, device="xla", requires_grad=True)
    with pytest.raises(TypeError, match="incompatible shapes") as caught:
        make_kernel_from_pallas(elementwise(faulty), like_first)(x)
    assert "return x + x[:3]" in [it.line for it in traceback.extract_tb(caught.tb)]
    with pytest.raises(ValueError, match=r"gives \[\(\[8, 128\].*but \[\(\[8\]"):
        make_kernel_from_pallas(cube, lambda x: [((8,), x.dtype)])(x)
    assert call_jax(cube, (x * 2,)).max() == 8


@pytest.mark.parametrize("batch", [(2,), (2, 2)])
def test_flash_attention(batch):
    ids = torch.tensor([0.0] * 5 + [1.0] * 7).expand(*batch, 12)
    visible = visibility(12, 12, causal=True, segments=[ids.view(-1, 12)[:1]] * 2)

    def on_device(q, k, v, bias, ids):
        return custom_kernel.FlashAttention.apply(q, k, v, True, ids, ids, 0.3, bias, None, None)

    function = either(
        on_device, lambda q, k, v, bias, _: plain_attention(q, k, v, visible, 0.3, bias)
    )
    operands = [randn(*batch, 2, 12, 8) for _ in range(3)]
    assert_parity(function, *operands, randn(*batch, 2, 12, 12), ids)


def test_flash_attention_does_not_scale_by_default():
    function = either(custom_kernel.flash_attention, plain_attention)
    assert_parity(function, randn(1, 2, 5, 4), randn(1, 2, 9, 4), randn(1, 2, 9, 4))


@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize(("causal", "reach"), [(True, None), (True, 3), (False, 3)])
def test_splash_attention(causal, reach, soft_cap):
    config = SplashAttentionConfig(attentiontype_local_sliding=bool(reach), slide_window_size=reach)
    assert SplashAttentionConfig.from_json(config.to_json()) == config
    ids = torch.tensor([[0] * 9 + [1] * 3, [0] * 12])
    visible = visibility(12, 12, causal, segments=(ids, ids))
    if reach:
        visible = visible.tril(reach).triu(-reach)
    function = either(
        lambda q, k, v, ids: splash_attention(q, k, v, config.to_json(), ids, causal, soft_cap),
        lambda q, k, v, _: plain_attention(q, k, v, visible, soft_cap=soft_cap),
    )
    assert_parity(function, randn(2, 4, 12, 4), randn(2, 2, 12, 4), randn(2, 2, 12, 4), ids)


@pytest.mark.parametrize(("inner", "columns"), [(16, 8), (5, 3)])
def test_gmm_and_its_gradients(inner, columns):
    lhs, rhs, sizes = randn(12, inner), randn(4, inner, columns), torch.tensor([3, 0, 7, 2])
    assert_parity(either(custom_kernel.GMM.apply, plain_grouped_product), lhs, rhs, sizes)

    grad = torch.randn(12, columns)
    expected = torch.autograd.grad(plain_grouped_product(lhs, rhs, sizes), (lhs, rhs), grad)
    found = custom_kernel.gmm_backward(*(it.detach().to("xla") for it in (grad, lhs, rhs, sizes)))
    torch.testing.assert_close(found, expected, check_device=False)


@pytest.mark.parametrize("length", [4, 6, 9])
@pytest.mark.parametrize("repeats", [[0, 2, 0, 4], [3, 1, 2, 0]])
def test_repeat_with_fixed_output_size(repeats, length):
    values, repeats = torch.tensor([10, 11, 12, 13]), torch.tensor(repeats)
    expected = [*values.repeat_interleave(repeats).tolist(), *[13] * length][:length]
    with no_fallback(), no_host_read():
        found = custom_kernel.repeat_with_fixed_output_size(
            values.to("xla"), repeats.to("xla"), length
        )
    assert found.tolist() == expected


@pytest.mark.parametrize("soft_cap", [None, 2.0])
@pytest.mark.parametrize("interpreted_kernel", [False, True])
def test_paged_attention(interpreted_kernel, soft_cap, monkeypatch):
    if interpreted_kernel:
        monkeypatch.setattr(targets, "current", lambda: targets.Target("tpu", "cpu", True))
    keys, values = torch.randn(2, 2, 9, 16, 128).bfloat16().float()  # as the kernel rounds them
    if not interpreted_kernel:
        keys[:, 8] = values[:, 8] = torch.nan
    lengths, pages = torch.tensor([40, 3]), torch.tensor([[5, 0, 2, 8], [7, 8, 8, 8]])

    def on_cpu(q, keys, values, lengths, pages):
        rows = [
            plain_attention(
                q[i, :, None],
                *(it[:, pages[i]].flatten(1, 2)[:, :length] for it in (keys, values)),
                soft_cap=soft_cap,
            )
            for i, length in enumerate(lengths)
        ]
        return torch.stack(rows)[:, :, 0]

    function = either(lambda *it: custom_kernel.paged_attention(*it, 2, None, soft_cap), on_cpu)
    assert_parity(function, torch.randn(2, 4, 128) / 8, keys, values, lengths, pages)


@pytest.mark.parametrize(
    "options", [{}, {"sliding_window": 3, "soft_cap": 2.0, "k_scale": 0.5, "v_scale": 2.0}]
)
def test_ragged_paged_attention_equals_jax_s_reference(options):
    from jax.experimental.pallas.ops.tpu.ragged_paged_attention import ref_ragged_paged_attention

    pages = torch.randn(9, 4, 4, 8)
    pages[8] = torch.nan
    indices = [
        [10, 1, 6, 99],
        [[5, 0, 2], [7, 8, 8], [1, 3, 8], [-4, 50, 8]],
        [0, 4, 5, 11, 0],
        [3],
    ]
    operands = [torch.randn(13, 4, 8), pages, *(torch.tensor(it).int() for it in indices)]
    arrays = (jnp.asarray(it.numpy()) for it in operands)
    expected = ref_ragged_paged_attention(*arrays, sm_scale=0.4, **options)
    with no_fallback(), no_host_read():
        found = custom_kernel.ragged_paged_attention(
            *(it.to("xla") for it in operands), sm_scale=0.4, **options
        )
    torch.testing.assert_close(found.cpu()[:11], torch.tensor(expected.tolist()))
    assert not found[11:].any()
