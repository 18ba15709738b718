"""The examples' command lines."""

import argparse
import contextlib
import math
import sys
from collections.abc import Callable, Iterator

import torch

import torch_xla  # noqa: F401 (it adds the device xla)


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )


@contextlib.contextmanager
def exit_on_bad_input() -> Iterator[None]:
    """With one line that names the cause, and status 1."""
    try:
        yield
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")


def device(name: str) -> torch.device:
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
