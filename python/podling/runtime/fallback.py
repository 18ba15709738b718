"""Tells the user where an op left the device."""

import sys
import warnings

from podling.job import stacks


class FallbackWarning(UserWarning):
    """An op ran on the CPU, which ends the current program and waits for it."""


def warn_of_fallback(op: str, reason: str) -> None:
    frames = stacks.walk(sys._getframe())
    places = ((code.co_filename, line) for code, line in frames if not stacks.is_core(code))
    warnings.warn_explicit(
        f"{op} ran on the CPU ({reason}). Each call waits for the device and copies its tensors; "
        "torch_xla.debug.metrics counts them.",
        FallbackWarning,
        *next(places, ("<unknown>", 0)),
    )
