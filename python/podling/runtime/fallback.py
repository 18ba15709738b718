"""Tells the user where an op left the device."""

import sys
import traceback
import warnings
from pathlib import Path
from types import FrameType

import torch

_PACKAGE = Path(__file__).parents[1]
_LIBRARIES = (Path(torch.__file__).parent, _PACKAGE, _PACKAGE.with_name("torch_xla"))


class FallbackWarning(UserWarning):
    """An op ran on the CPU, which ends the current program and waits for it."""


def _user_frame() -> FrameType | None:
    for frame, _ in traceback.walk_stack(sys._getframe()):
        path = Path(frame.f_code.co_filename)
        if not any(path.is_relative_to(library) for library in _LIBRARIES):
            return frame
    return None


def warn_of_fallback(op: str, reason: str) -> None:
    frame = _user_frame()
    warnings.warn_explicit(
        f"{op} ran on the CPU ({reason}). Each call waits for the device and copies its tensors; "
        "torch_xla.debug.metrics counts them.",
        FallbackWarning,
        frame.f_code.co_filename if frame else "<unknown>",
        frame.f_lineno if frame else 0,
    )
