"""Turns OpInfo's entries into cases. Importing this takes seconds and freezes backend flags."""

import time
import warnings

import torch
from torch.testing._internal import common_methods_invocations as opinfo
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_utils import set_rng_seed

from conformance.errors import check_errors
from conformance.invariants import differentiable_part
from conformance.results import ERRORS
from conformance.samples import OnHost, Sample
from conformance.values import Case, check_values

ENTRIES = {entry.full_name: entry for entry in opinfo.op_db}

# OpInfo runs random ops under a private seed. That would hide their use of the generator, which
# is how a random sample is told from one whose values must match.
opinfo.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

# An override counts if it is for every test, or for one of these, which compare two
# implementations on ordinary samples. Those for extreme values or other backends do not.
_COMPARING_TESTS = {
    None,
    "test_compare_cpu",
    "test_comprehensive",
    "test_noncontiguous_samples",
    "test_numpy_ref",
    "test_output_grad_match",
    "test_output_match",
    "test_quick",
    "test_ref_small_input",
    "test_reference_masked",
    "test_reference_nd",
    "test_reference_numerics",
    "test_reference_numerics_normal",
}

# Results in which large terms cancel, so that the order of summing shows: (rtol, atol).
_CANCELLING = {
    # These three are OpInfo's own for CUDA or MPS.
    ("nn.functional.conv_transpose3d", torch.float32): (1.3e-6, 1.3e-4),
    ("grid_sampler_2d", torch.float32): (2e-6, 2e-5),
    ("grid_sampler_3d", torch.float32): (1e-4, 1e-4),
    # OpInfo's own for scaled_dot_product_attention, which calls it.
    ("torch.ops.aten._scaled_dot_product_flash_attention_for_cpu", torch.float32): (5e-6, 5e-5),
    # Against float64 the CPU's own largest error in these is 1.6e-5, 2.6e-3 (its gradient subtracts
    # numbers near 1e4), 0.03 among elements up to 1e3, and 11 among elements up to 4e7.
    ("kron", torch.float32): (0.0, 5e-5),
    ("logcumsumexp", torch.float32): (0.0, 5e-3),
    ("linalg.householder_product", torch.float32): (3e-4, 0.0),
    ("matrix_exp", torch.float32): (3e-5, 0.0),
    # The gradient squares the condition number. Against float64 the CPU's is off by up to 7e-5.
    ("linalg.lstsq", torch.float32): (0.0, 7e-5),
    ("linalg.lstsq.grad_oriented", torch.float32): (0.0, 7e-5),
}


def applies(name, dtype):
    entry = ENTRIES[name]
    if dtype == ERRORS:
        return entry.error_inputs_func is not None
    return getattr(torch, dtype) in entry.supported_dtypes("cpu")


def check(name, dtype, device, limit):
    """Checks at most `limit` samples of an entry (0: all), or all of its `error_inputs`."""
    start = time.perf_counter()
    entry = ENTRIES[name]
    set_rng_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dtype == ERRORS:
            result = check_errors(name, entry.op, _bad_calls(entry), device)
        else:
            result = check_values(_case(entry, dtype, limit), device)
    result.seconds = round(time.perf_counter() - start, 3)
    return result


def _case(entry, dtype_name, limit):
    dtype = getattr(torch, dtype_name)
    backward = dtype in entry.supported_backward_dtypes("cpu")
    inputs = list(entry.sample_inputs("cpu", dtype, requires_grad=backward, set_seed=False))
    return Case(
        entry.full_name,
        dtype_name,
        entry.op,
        [_sample(entry, sample) for sample in _spread(inputs, limit)],
        _tolerance(entry, dtype),
        uninitialised="empty" in entry.name.split("_"),
    )


def _bad_calls(entry):
    return [
        (_sample(entry, error.sample_input), error.error_regex)
        for error in entry.error_inputs("cpu", set_seed=False)
    ]


def _spread(items, limit):
    if not 0 < limit < len(items):
        return items
    return [items[i * (len(items) - 1) // max(limit - 1, 1)] for i in range(limit)]


def _sample(entry, given):
    args, kwargs = [given.input, *given.args], dict(given.kwargs)
    if entry.name == "tensor_split" and torch.is_tensor(args[1]):
        args[1] = OnHost(args[1])
    if entry.is_factory_function and kwargs.get("device") is None:
        kwargs["device"] = "cpu"  # or the call would never reach the device
    part = differentiable_part(entry.full_name, given.output_process_fn_grad)
    return Sample(tuple(args), kwargs, part)


def _tolerance(entry, dtype):
    rtol, atol = _CANCELLING.get((entry.full_name, dtype), (0.0, 0.0))
    for override in _decorators(entry, dtype):
        if isinstance(override, toleranceOverride) and dtype in override.d:
            rtol, atol = max(rtol, override.d[dtype].rtol), max(atol, override.d[dtype].atol)
        elif isinstance(override, precisionOverride) and dtype in override.d:
            atol = max(atol, override.d[dtype])
    return rtol, atol


def _decorators(entry, dtype):
    for info in entry.decorators:
        if not isinstance(info, opinfo.DecorateInfo):
            yield info
        elif info.test_name in _COMPARING_TESTS and info.is_active(
            info.cls_name, info.test_name, "cpu", dtype, {"dtype": dtype, "device": "cpu"}
        ):
            yield from info.decorators
