"""Types for the command-line arguments that the examples share."""

import argparse
import math
from collections.abc import Callable

import torch


def device(name: str) -> torch.device:
    """The named device, with its backend loaded. Other devices work without Podling installed."""
    if name.partition(":")[0] == "xla":
        import torch_xla  # noqa: F401
    try:
        return torch.device(name)
    except RuntimeError:
        raise argparse.ArgumentTypeError(
            f"expected a device such as xla, xla:1 or cpu, got {name!r}"
        ) from None


def at_least(minimum: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < minimum:
            raise argparse.ArgumentTypeError(f"expected at least {minimum}, got {text}")
        return int(text)

    return integer


def positive_float(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text}")
    return float(text)
