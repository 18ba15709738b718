"""The attention that a GPU gets: its calls against JAX's, and its results on a stand-in."""

import json
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import podling
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling.runtime.attention_masks import structured_mask
from support.jobs import Job
from support.kernel_checks import either, kernel_taken, plain_attention, randn, visibility
from support.parity import assert_parity, compiled_modules

four = Job(__file__, "spmd", 4)
attention = F.scaled_dot_product_attention
BATCH, LENGTH = 4, 32
# Those of float16, with operands of magnitude 1 and results that are sums of 32 rounded terms.
HALF = {"rtol": 4e-3, "atol": 4e-3}


def gpu():
    from support import stand_in_gpu

    client = stand_in_gpu.start()
    xr.use_spmd()
    return client


def operands(heads=4, key_heads=2, length=LENGTH, features=16, dtype=torch.float16):
    torch.manual_seed(0)
    return [randn(BATCH, n, length, features, dtype=dtype) for n in (heads, key_heads, key_heads)]


def kept_keys():
    """Padding on the right, on the left, in the middle, and none."""
    kept = torch.ones(BATCH, LENGTH, dtype=torch.bool)
    kept[0, 20:] = kept[1, :7] = kept[2, 5:9] = False
    return kept


def documents():
    """Ids that differ only in their high bits."""
    return (torch.arange(LENGTH) + torch.arange(BATCH)[:, None]) // 10 << 40


def causal(q):
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool, device=q.device).tril()


MASKS = {
    "causal": lambda q, kept, ids: causal(q),
    "padding": lambda q, kept, ids: kept[:, None, None],
    "causal padding": lambda q, kept, ids: causal(q) & kept[:, None, None],
    "packed": lambda q, kept, ids: (ids[:, :, None] == ids[:, None]).tril()[:, None],
    "window by triu": lambda q, kept, ids: causal(q).triu(-4),
    "padded queries": lambda q, kept, ids: kept[:, None, :, None] & kept[:, None, None],
    "anything": lambda q, kept, ids: (kept[:, None, :, None] ^ kept[:, None, None]) | ~causal(q),
}


def calls_in(modules):
    from support import stand_in_gpu

    def without_defaults(config):
        if not isinstance(config, dict):
            return config
        defaults = [], "PRIMITIVE_TYPE_INVALID", "0"
        return {key: without_defaults(it) for key, it in config.items() if it not in defaults}

    parsed = [stand_in_gpu.parse(text) for text in modules]
    return [
        {
            "types": [str(it.type) for it in (*op.operands, *op.results)],
            "config": without_defaults(json.loads(op.attributes["backend_config"].value)),
            **{
                name: str(op.attributes[name])
                for name in ("call_target_name", "api_version", "operand_layouts", "result_layouts")
            },
        }
        for module in parsed
        for op in stand_in_gpu.custom_calls(module)
    ]


def calls_of_jax(dtype, has_mask, **options):
    import jax
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    def loss(q, k, v, mask):
        mask = mask if has_mask else None
        output = jax.nn.dot_product_attention(q, k, v, mask=mask, implementation="cudnn", **options)
        return output.astype("float32").sum()

    shapes = [jax.ShapeDtypeStruct((BATCH, LENGTH, n, 16), dtype) for n in (4, 2, 2)]
    shapes.append(jax.ShapeDtypeStruct((BATCH, 1, LENGTH, LENGTH), bool))
    answers = {"check_cudnn_version": 91000, "check_compute_capability": True}
    answers["is_cuda_compute_capability_equal"] = False
    with mock.patch.multiple(cudnn, **{k: mock.Mock(return_value=v) for k, v in answers.items()}):
        traced = jax.jit(jax.grad(loss, (0, 1, 2))).trace(*shapes)
        return calls_in([traced.lower(lowering_platforms=("cuda",)).as_text()])


def calls_of(function, dtype):
    inputs = [it.detach().to("xla").requires_grad_() for it in operands(dtype=dtype)]
    with compiled_modules() as modules:
        gradients = torch.autograd.grad(function(*inputs).sum(), inputs)
        gradients[0].cpu()
    return calls_in(modules)


@four
def test_the_calls_equal_jaxs():
    gpu()
    for dtype, name in ((torch.bfloat16, "bfloat16"), (torch.float16, "float16")):
        ours = calls_of(lambda *x: attention(*x, is_causal=True, enable_gqa=True), dtype)
        assert len(ours) == 2
        assert ours == calls_of_jax(name, False, is_causal=True)

    ours = calls_of(lambda *x: attention(*x, scale=0.3, enable_gqa=True), torch.bfloat16)
    assert ours == calls_of_jax("bfloat16", False, scale=0.3)

    def in_a_window(*x):
        return attention(
            *x, structured_mask((LENGTH, LENGTH), x[0].device, True, 5), enable_gqa=True
        )

    ours = calls_of(in_a_window, torch.bfloat16)
    assert ours == calls_of_jax("bfloat16", False, is_causal=True, local_window_size=(4, 0))

    kept = kept_keys().to("xla")[:, None, None]
    ours = calls_of(lambda *x: attention(*x, causal(kept) & kept, enable_gqa=True), torch.bfloat16)
    forward, backward = calls_of_jax("bfloat16", True, is_causal=True)
    # JAX also asks for the mask's gradient, and drops it.
    assert backward["types"].pop(-2) == f"tensor<{BATCH}x1x{LENGTH}x{LENGTH}xbf16>"
    of_mask = "dense<[3, 2, 1, 0]> : tensor<4xindex>, "
    backward["result_layouts"] = backward["result_layouts"].replace(of_mask, "")
    assert ours == [forward, backward]


def check(make_mask, spec=None, **sizes):
    def on_device(q, k, v, *rest):
        for it in (q, k, v) if spec else ():
            xs.mark_sharding(it, xs.Mesh(range(4), (2, 2), ("x", "y")), spec)
        return attention(q, k, v, make_mask(q, *rest), enable_gqa=True)

    def on_cpu(q, k, v, *rest):
        return plain_attention(q, k, v, make_mask(q, *rest), q.size(-1) ** -0.5)

    with kernel_taken("cudnn_attention"), compiled_modules() as modules:
        assert_parity(
            either(on_device, on_cpu), *operands(**sizes), kept_keys(), documents(), **HALF
        )
    return calls_in(modules)


@four
def test_each_mask_gives_the_formulas_results():
    gpu()
    for name, make_mask in MASKS.items():
        forward, _ = check(make_mask)
        is_causal = name in ("causal", "causal padding", "packed", "window by triu")
        assert ("CAUSAL" in str(forward["config"])) == is_causal, name
        assert ("Bias" in forward["call_target_name"]) == (name != "causal"), name


@four
def test_each_device_takes_its_own_batch_and_heads():
    gpu()
    for spec, key_heads, local in (
        ((("x", "y"), None, None, None), 2, ["1x32x4x16", "1x32x2x16"]),
        (("x", "y", None, None), 2, ["2x32x2x16", "2x32x1x16"]),
        (("x", None, "y", None), 2, ["2x32x2x16", "2x32x1x16"]),
        ((None, None, ("x", "y"), None), 2, ["2x32x2x16", "2x32x1x16"]),
    ):
        for call in check(MASKS["causal padding"], spec, key_heads=key_heads):
            assert call["types"][:2] == [f"tensor<{it}xf16>" for it in local], spec


@four
def test_one_key_head_is_repeated_for_split_queries():
    gpu()
    mesh = xs.Mesh(range(4), (4,), ("x",))

    def on_device(q, k, v):
        xs.mark_sharding(q, mesh, (None, "x", None, None))
        return attention(q, k, v, is_causal=True, enable_gqa=True)

    def on_cpu(q, k, v):
        return plain_attention(q, k, v, visibility(LENGTH, LENGTH, True), 0.25)

    inputs = [it[:1].detach().requires_grad_() for it in operands(key_heads=1)]
    with compiled_modules() as modules:
        assert_parity(either(on_device, on_cpu), *inputs, rtol=8e-3, atol=8e-3)
    assert calls_in(modules)[0]["types"][:2] == ["tensor<1x32x1x16xf16>"] * 2


@four
def test_explain_says_why_a_call_gets_the_portable_form():
    gpu()
    bias, odd = torch.randn(LENGTH, LENGTH).half(), torch.ones(31, 31, dtype=torch.bool).triu()
    for reason, inputs, mask in (
        ("its dtype is f32", operands(dtype=torch.float32), None),
        ("its head size is 12", operands(features=12), None),
        ("only even lengths", operands(length=31), odd),
        ("a dense bias", operands(), bias),
    ):
        with podling.explain() as found, compiled_modules() as modules:
            assert_parity(lambda *x: attention(*x, enable_gqa=True), *inputs, mask, **HALF)
        assert not calls_in(modules)
        (finding,) = (it for it in found.findings if it.kind == "kernel")
        assert reason in finding.what
        assert "test_cudnn.py" in finding.line


@four
def test_bfloat16_dropout_has_one_mask_in_both_passes():
    gpu()

    def attend(*x):
        torch.manual_seed(1)
        return attention(*x, dropout_p=0.25)

    q, k, v = operands(4, 4, features=LENGTH, dtype=torch.bfloat16)
    identity = torch.eye(LENGTH, dtype=torch.bfloat16).expand_as(v)
    kept = attend(*(it.detach().to("xla") for it in (q, k, identity))).cpu() != 0
    assert kept.double().mean() == pytest.approx(0.75, abs=0.02)

    def results(function, inputs):
        output = function(*inputs)
        seed = torch.linspace(-1, 2, LENGTH).bfloat16().to(output).expand_as(output)
        return [it.cpu().double() for it in (output, *torch.autograd.grad(output, inputs, seed))]

    exact = results(
        lambda q, k, v: (q @ k.mT * LENGTH**-0.5).softmax(-1) * kept / 0.75 @ v,
        [it.double() for it in (q, k, v)],
    )
    for got, wanted in zip(results(attend, [it.to("xla") for it in (q, k, v)]), exact, strict=True):
        assert (got - wanted).norm() <= torch.finfo(torch.bfloat16).eps * wanted.norm()


@four
def test_a_kernel_that_does_not_compile_warns_once_and_is_left_out():
    client = gpu()
    with (
        mock.patch.object(client, "has_cudnn", False),
        warnings.catch_warnings(record=True) as seen,
    ):
        warnings.simplefilter("always")
        for length in (18, 20):
            assert_parity(attention, *operands(2, 2, length), **HALF)
    (warning,) = (it for it in seen if it.category is podling.KernelWarning)
    assert "No execution plans" in str(warning.message)
