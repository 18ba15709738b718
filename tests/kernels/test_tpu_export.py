"""What the bridge gives a real TPU. Only a TPU's compiler could take these functions further."""

import pytest
import torch

from podling import _engine
from podling.compile.jax import kernels, targets
from podling.compile.jax.targets import Target
from support.parity import run_python
from torch_xla.core.xla_builder import call_jax
from torch_xla.experimental import custom_kernel

V5E, V6E = Target("tpu", "TPU v5 lite", False), Target("tpu", "TPU v6 lite", False)
Q, KV = ("bf16", [2, 4, 1024, 80]), ("bf16", [2, 2, 1024, 80])
SAVED = [Q, ("f32", [2, 4, 1024]), Q]


def kernel_count(text):
    return text.count("custom_call @tpu_custom_call")


@pytest.mark.parametrize(
    ("target", "options", "extra", "backward_kernels"),
    [
        (V5E, {"causal": 1}, [], 2),
        (V6E, {"causal": 1, "window": 300, "segments": 1}, [("i32", [2, 1024])] * 2, 1),
        (V6E, {"mask": 1}, [("i1", [2, 1, 1024, 1024])], 2),
    ],
)
def test_attention(target, options, extra, backward_kernels):
    operands, options = [Q, KV, KV, *extra], {"scale": 0.1, **options}
    forward = kernels.export("attention", operands, options, target)
    backward = kernels.export("attention_backward", operands + SAVED, options, target)
    assert (forward.results, backward.results) == (SAVED[:2], [Q, KV, KV])
    assert (kernel_count(forward.text), kernel_count(backward.text)) == (1, backward_kernels)
    assert "splash_mha_fwd" in forward.text
    assert "splash_mha_fwd" not in backward.text
    for function in (forward, backward):
        headers = [line for line in function.text.splitlines() if not line.startswith((" ", "}"))]
        assert all(it.startswith(f"func.func private @{function.name}") for it in headers)
        assert "loc(" not in function.text


@pytest.mark.parametrize(
    ("name", "rhs", "result"),
    [
        ("grouped_product", [3, 256, 1536], [200, 1536]),
        ("grouped_outer_product", [200, 1536], [3, 256, 1536]),
    ],
)
def test_grouped_products(name, rhs, result):
    function = kernels.export(name, [("bf16", [200, 256]), ("bf16", rhs), ("i32", [3])], {}, V5E)
    assert (function.results, kernel_count(function.text)) == ([("bf16", result)], 1)


def test_another_process_writes_the_same_function():
    arguments = "attention", [Q, KV, KV], {"scale": 0.5}, V5E
    code = f"from podling.compile.jax.kernels import *; print(export(*{arguments}).name)"
    result = run_python(code)
    assert result.stdout.strip() == kernels.export(*arguments).name, result.stderr


@pytest.mark.parametrize(
    ("operand", "kind", "reason"),
    [
        (("f16", [1, 1, 128, 64]), "TPU v4", "splash attention takes bf16 or f32, not f16"),
        (("f32", [1, 1, 197, 64]), "TPU7x", "the length 197 is no multiple of 128"),
        (("f32", [1, 1, 128, 512]), "TPU v5", "the head size 512 is over 256"),
        (("f32", [0, 1, 128, 64]), "TPU v5", "an operand is empty"),
        (("f32", [1, 1, 128, 64]), "TPU v3", "splash attention needs a TPU v4 or later"),
    ],
)
def test_declined_calls(operand, kind, reason, monkeypatch):
    monkeypatch.setattr(targets, "current", lambda: Target("tpu", kind, False))
    assert kernels.lower("attention", [operand] * 3, {"scale": 1.0}) == reason


@pytest.fixture
def defined(monkeypatch):
    """The text of each function that is defined for a v6e. The results are never computed."""
    texts, define = [], _engine.define_function
    monkeypatch.setattr(targets, "current", lambda: V6E)
    monkeypatch.setattr(_engine, "define_function", lambda *it: texts.append(it[1]) or define(*it))
    return texts


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype, device="xla")


def test_a_user_s_kernel_stays_a_kernel_and_knows_its_tpu(defined):
    custom_kernel.jax_import_guard()
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    generations = []

    def kernel(x, y):
        generations.append(pltpu.get_tpu_info().generation)
        y[...] = x[...] * 2

    call_jax(lambda x: pl.pallas_call(kernel, x)(x), (zeros(8, 128),))
    assert (generations, list(map(kernel_count, defined))) == ([6], [1])


def test_paged_attention(defined):
    lengths, pages = zeros(2, dtype=torch.int64), zeros(2, 4, dtype=torch.int64)
    cache = zeros(2, 8, 16, 128)
    custom_kernel.paged_attention(zeros(2, 4, 128), cache, cache, lengths, pages, 2)
    starts, count = zeros(3, dtype=torch.int32), zeros(1, dtype=torch.int32)
    cache = zeros(8, 16, 4, 128)
    custom_kernel.ragged_paged_attention(zeros(32, 4, 128), cache, lengths, pages, starts, count)
    assert list(map(kernel_count, defined)) == [1, 1]
