"""The dataset that reads an unpacked folder of images."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from podling.data import decoding, layout
from podling.data.bit_depth import Levels, checked_levels
from podling.data.cache import Cache
from podling.data.catalog import version_of
from podling.data.listing import list_files
from podling.data.samples import Transform
from podling_host.storage import urls

_DOWNLOADS = 16  # at a time, since a small file's time is mostly waiting


class RemoteFolder(Dataset[tuple[Any, Any]]):
    """torchvision's ImageFolder for any URL: a subfolder for each class, read through the cache."""

    def __init__(
        self,
        url: urls.Url,
        transform: Transform = None,
        target_transform: Transform = None,
        *,
        levels: Levels | None = None,
        cache_dir: urls.Url | None = None,
        cache_size: int | str | None = None,
    ) -> None:
        self.root = urls.normalize(url)
        self.transform, self.target_transform = transform, target_transform
        self._levels = None if levels is None else checked_levels("levels", levels)
        self._cache = Cache(cache_dir, cache_size)
        listing = list_files(self.root)
        names = [name for name in listing if decoding.is_image(name) and "/" in name]
        if not names:
            packed = " It is packed: use ShardedDataset." if layout.INDEX in listing else ""
            raise ValueError(f"{self.root}: expected a subfolder of images for each class.{packed}")
        self.classes = sorted({name.partition("/")[0] for name in names})
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        names.sort(key=lambda name: name.split("/"))
        self.targets = [self.class_to_idx[name.partition("/")[0]] for name in names]
        # Arrays, because each forked worker would come to hold its own copy of a list's objects.
        self._names = np.array([os.fsencode(name) for name in names])
        self._sizes = np.array([listing[name]["size"] for name in names])
        keys = [version_of(f"{self.root}/{name}", listing[name]) for name in names]
        self._keys = np.array(keys, dtype="S")

    @property
    def samples(self) -> list[tuple[str, int]]:
        """Each image's URL and label."""
        return [(self._url(index), label) for index, label in enumerate(self.targets)]

    def __len__(self) -> int:
        return len(self.targets)

    def _url(self, index: int) -> str:
        return f"{self.root}/{os.fsdecode(bytes(self._names[index]))}"

    def _read(self, index: int) -> bytes:
        key, size = self._keys[index].decode(), int(self._sizes[index])
        return self._cache.read_url(key, size, self._url(index))

    def _sample(self, index: int, content: bytes) -> tuple[Any, Any]:
        url, label = self._url(index), self.targets[index]
        try:
            image = decoding.decode(url, content, url, self._levels)
        except ValueError:  # the fault may be the download's, or the cache's
            self._cache.discard(self._keys[index].decode())
            image = decoding.decode(url, self._read(index), url, self._levels)
        image = (self.transform or decoding.as_tensor)(image)
        return image, self.target_transform(label) if self.target_transform else label

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self._sample(index, self._read(index))

    def __getitems__(self, indices: Sequence[int]) -> list[tuple[Any, Any]]:
        if type(self).__getitem__ is not RemoteFolder.__getitem__ or urls.is_local(self.root):
            return [self[index] for index in indices]
        with ThreadPoolExecutor(_DOWNLOADS) as pool:
            return list(map(self._sample, indices, pool.map(self._read, indices)))
