"""Opens a folder of classes or a pack, local or at a URL, with `podling.data`."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils.data import Subset

from common.sampling import hold_out
from podling.data import RemoteFolder, ShardedDataset
from torch_xla.utils import gcsfs

HELD_OUT = ("test", "val", "valid", "validation")

Folder = RemoteFolder | Subset[Any]


def square(image: Image.Image, size: int) -> torch.Tensor:
    """Scaled and cropped, as uint8 [3, size, size]."""
    return torch.tensor(np.asarray(ImageOps.fit(image, (size, size)))).permute(2, 0, 1)


def entries(folder: str, hint: str = "") -> dict[str, bool]:
    """The sorted paths in a folder, less what file managers leave, and whether each is a folder."""
    if re.match(r"\w+://", folder):
        found = {it.path: it.isdir for it in gcsfs.list(folder)} or None
    else:  # where a class may be a link
        path = Path(folder).expanduser()
        found = {str(it): it.is_dir() for it in path.iterdir()} if path.is_dir() else None
    if found is None:
        raise ValueError(f"{folder}: no such folder{hint}")
    return {it: found[it] for it in sorted(found) if not re.search(r"/(\.|__MACOSX)[^/]*$", it)}


def subfolders(folder: str) -> dict[str, str]:
    return {os.path.basename(path): path for path, is_dir in entries(folder).items() if is_dir}


def is_pack(folder: str) -> bool:
    marks = {"index.json": b'"podling-pack"', "packing.json": b'"plan"'}
    files = {os.path.basename(path): path for path in entries(folder)}
    return any(name in files and mark in gcsfs.read(files[name]) for name, mark in marks.items())


def open_pack(folder: str, split: str = "train", **options: Any) -> Any:
    data = ShardedDataset(folder, split, fields=("image", "cls"), **options)
    if len(data.classes or ()) < 2:
        raise ValueError(f"{folder}: training needs two classes; pack a subfolder for each")
    return data


def require_two_classes(folder: str, classes: list[str]) -> None:
    if len(classes) < 2:
        raise ValueError(f"{folder}: found only the class {classes[0]!r}; training needs two")


def _classes_in(folder: str, size: int) -> RemoteFolder:
    if not (names := subfolders(folder)):
        raise ValueError(f"{folder}: expected IDX files, or a subfolder of images for each class")
    data = RemoteFolder(folder, functools.partial(square, size=size))
    if empty := set(names) - set(data.classes):
        raise ValueError(f"{names[min(empty)]}: this class has no images; add some or remove it")
    return data


def open_folder(folder: str, size: int) -> tuple[Folder, Folder, list[str]]:
    """The training images, the held-out ones and the classes."""
    inside = {name.lower(): path for name, path in subfolders(folder).items()}
    test = next((inside[name] for name in HELD_OUT if name in inside), None)
    # Beside `car` and `boat`, a folder of images named `train` is a class.
    is_split = "train" in inside and (test or subfolders(inside["train"]))
    data = _classes_in(inside["train"] if is_split else folder, size)
    require_two_classes(folder, data.classes)
    if not (is_split and test):
        training, held_out = hold_out(torch.tensor(data.targets))
        return Subset(data, training.tolist()), Subset(data, held_out.tolist()), data.classes
    tests = _classes_in(test, size)
    if unknown := set(tests.classes) - set(data.classes):
        raise ValueError(f"{test}/{min(unknown)}: this class has no training images")
    tests.target_transform = [data.class_to_idx[name] for name in tests.classes].__getitem__
    return data, tests, data.classes
