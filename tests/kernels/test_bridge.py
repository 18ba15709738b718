"""call_jax: JAX's functions inside a step."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import podling
import torch_xla
from support.kernel_checks import either, randn
from support.parity import assert_parity, compiled_modules, compiles, no_host_read, run_python
from torch_xla.core.xla_builder import call_jax
from torch_xla.experimental.custom_kernel import jax_import_guard

jax_import_guard()


def through_jax(function, reference):
    return either(lambda *inputs: call_jax(function, inputs), reference)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64])
def test_results_and_gradients(dtype):
    function = through_jax(lambda a, b: jnp.sin(a) @ b, lambda a, b: a.sin() @ b)
    a, b = (torch.randn(shape, dtype=dtype, requires_grad=True) for shape in ((3, 4), (4, 2)))
    assert_parity(function, a, b)


def test_nested_and_static_arguments():
    def in_jax(layer, x, power, *, dtype, name):
        y = (x @ layer["weight"] + layer["rest"][0]) ** power
        return {name: y.astype(dtype), "largest": (y.argmax(1), None)}

    def on_device(x, weight, bias):
        layer = {"weight": weight, "rest": [bias, None]}
        return call_jax(in_jax, (layer, x.T, 3), {"dtype": torch.float32, "name": "y"})

    def on_cpu(x, weight, bias):
        y = (x.T @ weight + bias) ** 3
        return {"largest": (y.argmax(1).int(), None), "y": y}

    assert_parity(either(on_device, on_cpu), torch.randn(4, 3), randn(4, 5), randn(5))


def test_indices_unused_operands_and_results_that_are_operands():
    function = through_jax(lambda x, i, _: (x[i], x), lambda x, i, _: (x[i], x.clone()))
    assert_parity(function, randn(5, 2), torch.tensor([4, 0, 4]), torch.ones(2, dtype=torch.bool))


def test_a_result_shares_no_memory_with_an_operand():
    x = torch.ones(3, device="xla")
    call_jax(lambda x: x, (x,)).add_(1)
    assert x.tolist() == [1, 1, 1]


def test_no_operands_and_large_constants():
    table = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32)
    found = call_jax(lambda n, table: jnp.asarray(table)[:n], (60, table))
    assert torch.equal(found.cpu(), torch.from_numpy(table[:60]))


def test_functions_that_jax_gives_to_lapack():
    x = torch.randn(4, 4)
    function = through_jax(jnp.linalg.cholesky, torch.linalg.cholesky)
    assert_parity(function, x @ x.T + 4 * torch.eye(4))


def test_the_backward_pass_has_the_forward_pass_s_random_key():
    @jax.checkpoint
    def drop(x, key):
        return x * jax.random.bernoulli(key, 0.5, x.shape)

    x = torch.ones(64, device="xla", requires_grad=True)
    y = call_jax(lambda x, seed: drop(x, jax.random.key(seed)), (x, torch.tensor(7, device="xla")))
    y.sum().backward()
    assert torch.equal(x.grad.cpu(), y.cpu())
    assert 0 < y.sum() < 64


def test_a_function_is_traced_once_for_each_signature():
    traces = []

    def scale(x, factor, table):
        traces.append(factor)
        return x * factor + table

    for size, factor in [(2, 2), (2, 2), (3, 2), (2, 2.0), (2, 2)]:
        x = torch.ones(size, dtype=torch.int32, device="xla")
        found = call_jax(functools.partial(scale, table=np.int32([1])), (x, factor))
        assert found.dtype == (x * factor).dtype
        assert found.tolist() == [3] * size
    assert len(traces) == 3


def test_a_new_lambda_in_each_step_is_the_same_program():
    x = torch.ones(4, device="xla")
    for step in range(5):
        if step == 2:
            before = compiles()
        x = call_jax(lambda x: x * 2, (x,))
        torch_xla.sync(wait=True)
    assert compiles() == before
    assert x.tolist() == [32] * 4


def test_functions_of_one_name_share_a_program():
    def times(factor):
        inner = jax.jit(lambda x: jnp.where(x > 0, x * factor, 0))
        return lambda x: inner(x)

    x = torch.ones(2, device="xla")
    with compiled_modules() as modules, no_host_read():
        y = call_jax(times(2), (x,)) + call_jax(times(3), (x,)) + call_jax(times(3), (-x,))
        torch_xla.sync(wait=True)
    assert len(modules) == 1
    assert y.tolist() == [5, 5]


@pytest.mark.parametrize("wrap", [podling.capture, pytest.param(None, marks=pytest.mark.long)])
def test_inside_compiled_functions(wrap):
    wrap = wrap or torch.compile(backend="openxla")
    function = wrap(lambda x: call_jax(jnp.tanh, (x * 2,)) + 1)
    for _ in range(4):
        x = torch.randn(5)
        torch.testing.assert_close(function(x.to("xla")).cpu(), (x * 2).tanh() + 1)


def test_a_function_with_no_gradient_fails_only_in_the_backward_pass():
    def halve(x):
        return jax.lax.while_loop(lambda x: x.max() > 1, lambda x: x / 2, x)

    x = torch.full((2,), 6.0, device="xla", requires_grad=True)
    y, line = call_jax(halve, (x,)), inspect.currentframe().f_lineno
    assert y.tolist() == [0.75, 0.75]
    with pytest.raises(RuntimeError, match=f"test_bridge.py:{line}: .*while_loop"):
        y.sum().backward()


def test_bad_calls():
    x = torch.ones(2, device="xla")
    with pytest.raises(TypeError, match="call_jax: expected an xla tensor, but got one on cpu"):
        call_jax(jnp.add, (x, torch.ones(2)))
    with pytest.raises(TypeError, match=r"Write \(x,\)"):
        call_jax(jnp.sin, x)
    with pytest.raises(TypeError, match="incompatible shapes"):
        call_jax(jnp.add, (x, torch.ones(3, device="xla")))
    for callback in (
        lambda x: jax.pure_callback(np.sin, x, x),
        lambda x: jax.debug.print("{}", x) or x,
    ):
        with pytest.raises(NotImplementedError, match="callback"):
            call_jax(callback, (x,))


def test_jax_is_optional_is_imported_late_and_opens_only_the_cpu():
    code = """
        import sys, torch, torch_xla.core.xla_builder as xb
        import torch_xla.experimental.splash_attention
        from torch_xla.experimental.custom_kernel import jax_import_guard
        from podling.compile.jax import kernels
        assert "jax" not in sys.modules
        x = torch.ones(2, device="xla")

        sys.modules["jax"] = None
        jax_import_guard()
        print(kernels.lower("attention", [("f32", [1, 1, 128, 64])] * 3, {"scale": 1.0}))
        try:
            xb.call_jax(abs, (x,))
        except ImportError as error:
            print(error)

        del sys.modules["jax"]
        print(xb.call_jax(abs, (-x,)).tolist())
        from jax._src import xla_bridge
        print(list(xla_bridge.backends()), [it for it in sys.modules if "jax_plugins." in it])
    """
    result = run_python(code, {"JAX_PLATFORMS": "cuda", "PJRT_DEVICE": "CPU"})
    assert result.stdout.splitlines() == [
        "splash attention needs JAX, which is not installed",
        "call_jax needs JAX. Run: pip install 'podling[simulate]'",
        "[1.0, 1.0]",
        "['cpu'] []",
    ], result.stderr
