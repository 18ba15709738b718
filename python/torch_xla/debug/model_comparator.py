"""Saves the tensors of two runs, and says where they differ. It also runs with `python -m`."""

import argparse
import collections
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from podling.runtime import ranks

Folder = str | os.PathLike[str]

_folder: Folder | None = None
_counts: collections.Counter[Path] = collections.Counter()


def configure(save_dir: Folder | None) -> None:
    global _folder
    _folder = save_dir
    _counts.clear()


def save(name: str | None, tensor: Tensor, step: int | None = None) -> Tensor:
    """Writes `[step-STEP/]NAME.NUMBER` if `configure` or MODELCMP_SAVEDIR has given a folder."""
    if folder := _folder or os.environ.get("MODELCMP_SAVEDIR"):
        values, caller = tensor.detach().cpu(), sys._getframe(1)
        name = name or f"{Path(caller.f_code.co_filename).name}.l{caller.f_lineno}"
        if ranks.is_master_ordinal():
            stem = Path(folder, "" if step is None else f"step-{step}", name)
            stem.parent.mkdir(parents=True, exist_ok=True)
            torch.save(values, f"{stem}.{_counts[stem]}")
            _counts[stem] += 1
    return tensor


def compare_tensors(
    tensor1: Tensor, tensor2: Tensor, rtol: float = 1e-5, atol: float = 1e-8, max_diffs: int = 25
) -> str:
    """A line for each of the largest differences, or nothing. NaN equals only NaN."""
    if tensor1.shape != tensor2.shape:
        return f"The shapes differ: {list(tensor1.shape)} and {list(tensor2.shape)}\n"
    a, b = (it.detach().cpu() for it in (tensor1, tensor2))
    x, y = (
        it.to(torch.cdouble if a.is_complex() or b.is_complex() else torch.double) for it in (a, b)
    )
    errors = (x - y).abs()
    is_near = errors.isfinite() & (errors <= (x.abs().maximum(y.abs()) * rtol).clamp(min=atol))
    differs = ~(is_near | (x == y) | (x.isnan() & y.isnan()))
    places = differs.nonzero()[errors[differs].argsort(descending=True)[:max_diffs]].tolist()
    lines = [f"{at}: {a[tuple(at)].item()} and {b[tuple(at)].item()}" for at in places]
    if rest := int(differs.sum()) - len(places):
        lines += [f"and {rest} more"]
    return "".join(f"{line}\n" for line in lines)


def tensor_file_compare(
    path1: Folder, path2: Folder, rtol: float = 1e-5, atol: float = 1e-8, max_diffs: int = 25
) -> str:
    first, second = (torch.load(it, weights_only=True) for it in (path1, path2))
    lines = compare_tensors(first, second, rtol, atol, max_diffs)
    return lines and f"{path1} differs from {path2}:\n{lines}"


def compare(
    save_dir1: Folder,
    save_dir2: Folder,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    max_diffs: int = 25,
) -> str:
    folders = Path(save_dir1), Path(save_dir2)
    if absent := [it for it in folders if not it.is_dir()]:
        raise FileNotFoundError(f"compare: there is no folder {absent[0]}.")
    names = {
        it.relative_to(folder) for folder in folders for it in folder.rglob("*") if it.is_file()
    }
    report = ""
    for name in sorted(it for it in names if it.suffix[1:].isdecimal()):
        first, second = (folder / name for folder in folders)
        missing = "".join(f"{it} is missing\n" for it in (first, second) if not it.exists())
        report += missing or tensor_file_compare(first, second, rtol, atol, max_diffs)
    return report


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("save_dir1")
    parser.add_argument("save_dir2")
    for option, default in (("--rtol", 1e-5), ("--atol", 1e-8), ("--max_diffs", 25)):
        parser.add_argument(option, type=type(default), default=default)
    sys.exit(compare(**vars(parser.parse_args())) or 0)
