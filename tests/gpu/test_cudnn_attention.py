import functools
import pickle
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from support.parity import no_fallback
from torch_xla.debug import metrics

RESULTS = ("output", "query's gradient", "key's gradient", "value's gradient")
# Rounding the inputs, the weights and the results leaves about a third of these.
TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 1.5e-3}


@dataclass(frozen=True)
class Case:
    dtype: torch.dtype = torch.bfloat16
    length: int = 256
    key_heads: int = 4
    size: int = 64
    is_causal: bool = False
    scale: float | None = None
    window: int = 0
    real: tuple | None = None  # each row's first real key, and the end of them
    documents: tuple | None = None  # each row's boundaries

    @functools.cached_property
    def tensors(self):
        """Query, key, value and the output's gradient."""
        generator = torch.Generator().manual_seed(0)
        shapes = [(2, n, self.length, self.size) for n in (4, self.key_heads, self.key_heads, 4)]
        return [torch.randn(shape, generator=generator).to(self.dtype) for shape in shapes]

    @property
    def mask(self):
        places = torch.arange(self.length)
        rows = [(places >= first) & (places < end) for first, end in self.real or ()]
        return torch.stack(rows)[:, None, None] if rows else None

    @property
    def segments(self):
        places = torch.arange(self.length)
        rows = [torch.bucketize(places, torch.tensor(it), right=True) for it in self.documents]
        return torch.stack(rows).int()

    def dense_mask(self):
        distance = torch.arange(self.length)[:, None] - torch.arange(self.length)
        allowed = distance >= (0 if self.is_causal else -self.length)
        allowed &= distance < (self.window or self.length)
        if self.documents:
            allowed = allowed & (self.segments[:, None, :, None] == self.segments[:, None, None])
        return allowed & self.mask if self.real else allowed


PACKED = ((0, 100, 130, 256), (0, 64, 256))
CASES = {
    "plain": Case(),
    "causal": Case(is_causal=True),
    "float16": Case(dtype=torch.float16, is_causal=True),
    "grouped keys": Case(key_heads=2, size=128, is_causal=True),
    "one key head": Case(key_heads=1, dtype=torch.float16),
    "scale": Case(scale=0.05),
    "ragged tiles": Case(length=198),
    "padding": Case(real=((0, 256), (0, 141))),
    "padding on the left": Case(real=((37, 256), (0, 256)), dtype=torch.float16),
    "causal padding": Case(real=((0, 200), (0, 77)), key_heads=2, is_causal=True),
    "window": Case(window=48, is_causal=True),
    "packed": Case(documents=PACKED),
    "causal packed": Case(documents=PACKED, key_heads=2, is_causal=True, dtype=torch.float16),
    "packed window": Case(documents=PACKED, window=24, is_causal=True),
}


@contextmanager
def takes_the_kernel(is_expected):
    before = metrics.counter_value("Kernel:cudnn_attention") or 0
    with no_fallback():
        yield
    assert ((metrics.counter_value("Kernel:cudnn_attention") or 0) > before) == is_expected


def with_gradients(attend, tensors):
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    output = attend(*inputs)
    return [it.cpu().float() for it in (output, *torch.autograd.grad(output, inputs, tensors[3]))]


def attend_on_device(case, *inputs):
    mask = case.mask.to("xla") if case.real else None
    options = {"is_causal": case.is_causal, "scale": case.scale}
    if not (case.window or case.documents or (case.real and case.is_causal)):
        return F.scaled_dot_product_attention(*inputs, mask, enable_gqa=True, **options)
    segments = case.segments.to("xla") if case.documents else None
    options |= {"query_segments": segments, "key_segments": segments, "window": case.window}
    return torch.ops.podling.attention(*inputs, mask=mask, **options)[0]


@functools.cache
def on_device(case, on_gpu):
    with takes_the_kernel(on_gpu):
        tensors = [tensor.to("xla") for tensor in case.tensors]
        return with_gradients(functools.partial(attend_on_device, case), tensors)


def assert_near(actual, expected, tolerance):
    for name, ours, theirs in zip(RESULTS, actual, expected, strict=True):
        assert (ours - theirs).norm() <= tolerance * theirs.norm(), name
        # One wrong row, at the edge of a mask, would be lost in the norm.
        assert (ours - theirs).abs().max() <= 3 * tolerance * theirs.abs().max(), name


@pytest.fixture(scope="module")
def from_jax(tmp_path_factory):
    def call(case):
        options = {name: getattr(case, name) for name in ("is_causal", "window", "scale")}
        options |= {"documents": case.documents, "mask": case.mask.numpy() if case.real else None}
        arrays = [tensor.float().numpy() for tensor in case.tensors]
        return str(case.dtype).removeprefix("torch."), arrays, options

    calls, answers = (tmp_path_factory.mktemp("jax") / name for name in ("calls", "answers"))
    calls.write_bytes(pickle.dumps({name: call(case) for name, case in CASES.items()}))
    script = Path(__file__).with_name("jax_attention.py")
    subprocess.run([sys.executable, script, calls, answers], check=True)
    return pickle.loads(answers.read_bytes())


@pytest.mark.parametrize("name", CASES)
def test_it_matches_float32_on_the_cpu(name, on_gpu):
    case = CASES[name]
    options = {"attn_mask": case.dense_mask(), "scale": case.scale, "enable_gqa": True}
    attend = functools.partial(F.scaled_dot_product_attention, **options)
    expected = with_gradients(attend, [tensor.float() for tensor in case.tensors])
    assert_near(on_device(case, on_gpu), expected, TOLERANCES[case.dtype])


@pytest.mark.parametrize("name", CASES)
def test_it_matches_jax(name, on_gpu, from_jax):
    assert not isinstance(from_jax[name], str), f"JAX failed: {from_jax[name]}"
    expected = map(torch.from_numpy, from_jax[name])
    assert_near(on_device(CASES[name], on_gpu), expected, TOLERANCES[CASES[name].dtype])


def test_dropout_is_new_each_step_and_the_same_in_the_backward_pass():
    length, rate = 128, 0.25
    query, key, _, gradient = Case(length=length, size=length).tensors
    # With these values the output is the weights themselves, after dropout.
    identity = torch.eye(length, dtype=query.dtype).expand_as(query).contiguous()
    attend = functools.partial(F.scaled_dot_product_attention, dropout_p=rate)
    tensors = [tensor.to("xla") for tensor in (query, key, identity, gradient)]
    with takes_the_kernel(False):
        first, second = (with_gradients(attend, tensors) for _ in range(2))

    kept = first[0] != 0
    assert kept.float().mean() == pytest.approx(1 - rate, abs=0.01)
    agreement = (kept == (second[0] != 0)).float().mean()
    assert agreement == pytest.approx(rate**2 + (1 - rate) ** 2, abs=0.01)

    def with_that_mask(query, key, value):
        return ((query @ key.mT * length**-0.5).softmax(-1) * kept / (1 - rate)) @ value

    expected = with_gradients(with_that_mask, [tensor.cpu().float() for tensor in tensors])
    assert_near(first, expected, TOLERANCES[query.dtype])
