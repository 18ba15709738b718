"""Writes the program that would compute some tensors to a file."""

import collections
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from torch_xla import _XLAC

_numbers: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


def save_tensors_graph(save_dir: str, name: str, tensors: Sequence[torch.Tensor]) -> None:
    """To `NAME-THREAD-NUMBER.FORMAT`, in the format that SAVE_GRAPH_FMT names."""
    form = os.environ.get("SAVE_GRAPH_FMT", "text")
    if form not in ("text", "hlo", "dot"):
        raise RuntimeError(f"SAVE_GRAPH_FMT is {form!r}, but must be text, hlo or dot.")
    text = getattr(_XLAC, f"_get_xla_tensors_{form}")(tensors)
    stem = f"{name}-{threading.get_ident()}"
    Path(save_dir, f"{stem}-{next(_numbers[stem])}.{form}").write_text(text, encoding="utf-8")
