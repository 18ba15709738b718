"""Runs a function on the CPU and on the device, and compares."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_xla
from podling import _engine
from torch_xla.debug import metrics


@contextmanager
def no_fallback():
    """Fails if any op inside runs on the CPU."""
    before = {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}
    yield
    after = {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}
    assert after == before, f"ran on the CPU: {[op for op in after if after[op] != before.get(op)]}"


@contextmanager
def no_host_read():
    """Fails if anything inside downloads from the device."""
    before = metrics.metric_data("TransferFromDeviceTime")
    yield
    assert metrics.metric_data("TransferFromDeviceTime") == before, "a tensor was read"


@contextmanager
def compiled_modules():
    """Yields a list that ends up holding the text of each program compiled inside."""
    torch_xla.sync(wait=True)
    modules = []
    _engine.start_keeping_modules()
    try:
        yield modules
    finally:
        modules += _engine.stop_keeping_modules()


def compiles():
    return metrics.counter_value("UncachedCompile") or 0


def _run(function, inputs, device):
    def move(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    inputs = tree_map_only(torch.Tensor, move, inputs)
    result = function(*inputs)
    leaves = [t for t in tree_leaves(inputs) if torch.is_tensor(t) and t.requires_grad]
    outputs = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.requires_grad]
    gradients = ()
    if leaves and outputs:
        generator = torch.Generator().manual_seed(0)
        seeds = [torch.randn(t.shape, generator=generator).to(device, t.dtype) for t in outputs]
        gradients = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True)
    return result, inputs, gradients


def assert_parity(function, *inputs, **tolerances):
    """On the device and with no fallback, `function` gives the CPU's results, leaves the inputs
    as the CPU does, and has its gradients for inputs that require one."""
    expected = _run(function, inputs, "cpu")
    with no_fallback():
        actual = _run(function, inputs, "xla")
        assert all(t.is_xla for t in tree_leaves(actual) if torch.is_tensor(t))
        actual = tree_map_only(torch.Tensor, lambda t: t.cpu(), actual)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def run_python(code, env=None, timeout=180):
    """Runs `code` in a new interpreter. In `env`, None unsets a variable."""
    variables = {k: v for k, v in {**os.environ, **(env or {})}.items() if v is not None}
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code)],
        env=variables,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
