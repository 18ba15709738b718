"""What the tests of kernels compare with."""

from contextlib import contextmanager

import torch

from torch_xla.debug import metrics


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def visibility(queries, keys, causal=False, window=0, segments=None):
    distance = torch.arange(queries)[:, None] - torch.arange(keys)
    visible = (distance >= 0 if causal else torch.ones_like(distance, dtype=torch.bool)) & (
        distance < (window or queries)
    )
    if segments is not None:
        visible = visible & (segments[0][:, None, :, None] == segments[1][:, None, None, :])
    return visible


def plain_attention(q, k, v, visible=None, scale=1.0, bias=0.0, soft_cap=None):
    """The formula, in float64. A query that sees nothing gives zeros."""
    k, v = (it.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for it in (k, v))
    scores = (q.double() @ k.mT + bias) * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if visible is None:
        return (scores.softmax(-1) @ v).to(q.dtype)
    return ((scores.masked_fill(~visible, -1e30).softmax(-1) * visible) @ v).to(q.dtype)


def plain_grouped_product(lhs, rhs, sizes):
    sizes = sizes.tolist()
    *groups, rest = lhs.split([*sizes, len(lhs) - sum(sizes)])
    products = [rows @ matrix for rows, matrix in zip(groups, rhs, strict=True)]
    return torch.cat([*products, rest.new_zeros(len(rest), rhs.shape[2])])


def either(on_device, on_cpu):
    """One function for `assert_parity`."""
    return lambda *inputs: (on_device if inputs[0].is_xla else on_cpu)(*inputs)


@contextmanager
def kernel_taken(name):
    """Fails unless a program that is lowered inside holds the kernel."""
    before = metrics.counter_value(f"Kernel:{name}") or 0
    yield
    assert (metrics.counter_value(f"Kernel:{name}") or 0) > before, f"{name} was not taken"
