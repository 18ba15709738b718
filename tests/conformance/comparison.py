"""Says how two observations differ, if they do. Each function gives a message or None."""

import torch
from torch.testing._comparison import default_tolerances

_PARTS = {"outputs": "output", "inputs": "after the call, input", "gradients": "gradient"}


def structure_mismatch(actual, expected):
    """Compares all but the values."""
    for part, label in _PARTS.items():
        ours, theirs = getattr(actual, part), getattr(expected, part)
        if len(ours) != len(theirs):
            return f"{len(ours)} {part}, expected {len(theirs)}"
        for i, (a, e) in enumerate(zip(ours, theirs, strict=True)):
            if _type(a) != _type(e):
                return f"{label} {i} is {_type(a)}, expected {_type(e)}"
    if actual.strays:
        return f"outputs {actual.strays} are not on the device"
    if actual.aliases != expected.aliases:
        return f"the outputs alias inputs {actual.aliases}, expected {expected.aliases}"
    if actual.requires_grad != expected.requires_grad:
        return f"requires_grad is {actual.requires_grad}, expected {expected.requires_grad}"
    return None


def value_mismatch(actual, expected, tolerance, exact=None):
    """Compares values. `tolerance` is an (rtol, atol) that may widen PyTorch's default.

    `exact` is the same call in float64. Where the CPU's own rounding error exceeds the tolerance,
    as in a long bfloat16 sum, no other order of evaluation can reproduce it. So an element also
    passes if it is no further from the exact value than the CPU's is, give or take the tolerance.
    PyTorch judges its decompositions against float64 for the same reason.
    """
    for part, label in _PARTS.items():
        pairs = zip(getattr(actual, part), getattr(expected, part), strict=True)
        for i, (a, e) in enumerate(pairs):
            truth = getattr(exact, part)[i] if exact else None
            if message := _difference(a, e, tolerance, truth):
                return f"{label} {i}: {message}"
    return None


def _type(value):
    if torch.is_tensor(value):
        return f"{value.dtype}{list(value.shape)}"
    return type(value).__name__


def _difference(actual, expected, tolerance, exact):
    if isinstance(expected, (float, complex)):
        actual, expected = torch.tensor(actual), torch.tensor(expected)
    if not torch.is_tensor(expected):
        return None if actual == expected else f"{actual!r}, expected {expected!r}"
    if expected.is_floating_point() or expected.is_complex():
        rtol, atol = map(max, default_tolerances(expected.dtype), tolerance)
        wide = torch.complex128 if expected.is_complex() else torch.float64
        actual, expected = actual.to(wide), expected.to(wide)
        close = torch.isclose(actual, expected, rtol, atol, equal_nan=True)
        if torch.is_tensor(exact) and exact.shape == expected.shape:
            allowed = (expected - exact).abs() + atol + rtol * exact.abs()
            close |= allowed.isfinite() & ((actual - exact).abs() <= allowed)
        bounds = f" (rtol {rtol:g}, atol {atol:g})"
    else:
        close, bounds = actual == expected, ""
    if close.all():
        return None
    differing = (~close).nonzero()
    first = tuple(differing[0].tolist())
    return (
        f"{len(differing)} of {close.numel()} elements differ{bounds}; "
        f"at {list(first)}: {actual[first].item()}, expected {expected[first].item()}"
    )
