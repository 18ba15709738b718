"""PyTorch on the CPU says what is right."""

import torch

from podling.runtime import metrics

# A TPU's exp and tanh are less exact than a CPU's; a wrong result is off by far more.
_TOLERANCE = 1e-3


class WrongResult(Exception):
    pass


def compare(
    what: str, actual: torch.Tensor, expected: torch.Tensor, tolerance: float = _TOLERANCE
) -> float:
    """The largest difference, relative to the largest value."""
    found, expected = actual.detach().cpu(), expected.detach()
    if ops := metrics.executed_fallback_ops():
        raise WrongResult(f"{what} ran {', '.join(ops)} on the CPU instead of the device")
    if found.shape != expected.shape:
        raise WrongResult(f"{what} has shape {list(found.shape)}, not {list(expected.shape)}")
    if tolerance == 0:
        if not torch.equal(found, expected):
            raise WrongResult(f"{what} is not the CPU's")
        return 0
    error = float((found - expected).abs().max() / expected.abs().max().clamp(min=1e-6))
    if not error <= tolerance:
        raise WrongResult(f"{what} differs from the CPU's by {error:.2g} of its size")
    return error
