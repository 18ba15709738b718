"""Data at a URL, and folders that `podling pack` has made. Only these need Podling installed."""

import contextlib
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Location = Path | str  # the latter is a URL


def location(text: str) -> Location:
    return text.rstrip("/") if re.match(r"\w+://", text) else Path(text).expanduser()


def read(source: Location) -> bytes:
    if isinstance(source, Path):
        return source.read_bytes()
    from torch_xla.utils import gcsfs

    return gcsfs.read(source)


def is_pack(source: Location) -> bool:
    for name, mark in (("index.json", b'"podling-pack"'), ("packing.json", b'"plan"')):
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return mark in read(source / name if isinstance(source, Path) else f"{source}/{name}")
    return False


def open_pack(source: Location, split: str = "train", **options: Any) -> Any:
    from podling.data import ShardedDataset

    data = ShardedDataset(source, fields=("image", "cls"), split=split, **options)
    if len(data.classes or ()) < 2:
        raise ValueError(f"{source}: training needs two classes; pack a subfolder for each")
    return data


def _copy(url: str, folder: Path) -> None:
    from torch_xla.utils import gcsfs

    folder.mkdir(exist_ok=True)
    for blob in gcsfs.list(url):
        name = blob.path.rpartition("/")[2]
        if name.startswith(".") or blob.path == url:
            continue
        if blob.isdir:
            _copy(blob.path, folder / name)
        else:
            (folder / name).write_bytes(gcsfs.read(blob.path))


@contextlib.contextmanager
def local_copy(url: str) -> Iterator[Path]:
    """Of a small folder. Errors about its files name their URLs."""
    with tempfile.TemporaryDirectory() as folder:
        _copy(url, Path(folder))
        if not any(Path(folder).iterdir()):
            raise ValueError(f"{url}: no such folder")
        try:
            yield Path(folder)
        except ValueError as error:
            raise ValueError(str(error).replace(folder, url)) from None
