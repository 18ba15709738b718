"""Which line of a stack is the user's own."""

import functools
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import CodeType, FrameType

import torch

Frame = tuple[CodeType, int]

_PACKAGES = Path(__file__).parents[2]
_OURS = tuple(
    os.path.join(_PACKAGES, name, "") for name in ("podling", "podling_host", "torch_xla")
)
_CORE = (*_OURS, os.path.join(os.path.dirname(torch.__file__), ""), "<frozen")
_INSTALLED = re.compile(r".*/(site|dist)-packages/")
_STANDARD = sysconfig.get_path("stdlib")


@functools.cache
def _distance(file: str) -> int:
    """0 for the user's files, 1 for libraries, 2 for Python, PyTorch and Podling."""
    if file.startswith(_CORE):
        return 2
    return 1 if _INSTALLED.match(file) else 2 if file.startswith(_STANDARD) else 0


def walk(frame: FrameType | None) -> Iterator[Frame]:
    while frame is not None:
        yield frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno
        frame = frame.f_back


def _show(frame: Frame) -> str:
    file = _INSTALLED.sub("", frame[0].co_filename)
    return f"{file.removeprefix(os.path.join(os.getcwd(), ''))}:{frame[1]}"


def lines(frames: Iterable[Frame]) -> list[str]:
    """The user's, innermost first, each as "train.py:41"; if there is none, a library's."""
    known = [(_distance(frame[0].co_filename), frame) for frame in frames]
    nearest = min([1, *(distance for distance, _ in known)])
    return [_show(frame) for distance, frame in known if distance == nearest]


def blamed(frames: Sequence[Frame]) -> list[str]:
    """The user's lines, after the innermost one if that is a library's."""
    known = [frame for frame in frames if not is_core(frame[0])]
    return [_show(it) for depth, it in enumerate(known) if depth == 0 or is_users(it[0])]


def line(frames: Iterable[Frame] | None = None) -> str:
    """The first of `lines`, by default of this thread."""
    found = lines(walk(sys._getframe()) if frames is None else frames)
    return found[0] if found else "an unknown line"


def is_users(code: CodeType) -> bool:
    return _distance(code.co_filename) == 0


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_OURS)


def is_core(code: CodeType) -> bool:
    """Whether it is Python's, PyTorch's or Podling's."""
    return _distance(code.co_filename) == 2


def is_loader(code: CodeType) -> bool:
    return code.co_name == "__next__" and _distance(code.co_filename) == 2
