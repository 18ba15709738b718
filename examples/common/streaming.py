"""Image datasets that are too large for memory: a folder or a pack, read as needed, or noise."""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

import torch_xla.runtime as xr
from common import folders
from common.sampling import share_of_batches

Sample = tuple[torch.Tensor, int]

FAKE_CLASSES = 1000


def _scaled(image: torch.Tensor, flip: bool) -> torch.Tensor:
    return (image.flip(2) if flip else image) / 127.5 - 1


class FakeImages(Dataset[Sample]):
    """Noise with random labels. An index gives the same sample in every process."""

    def __init__(self, count: int, size: int) -> None:
        self.count, self.size = count, size

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Sample:
        generator = torch.Generator().manual_seed(index % self.count)
        image = torch.rand(3, self.size, self.size, generator=generator) * 2 - 1
        return image, int(torch.randint(FAKE_CLASSES, (), generator=generator))


class FolderImages(Dataset[Sample]):
    """An index past the end is a later pass, and decides the flip alike in every process."""

    def __init__(self, data: folders.Folder, flip: bool) -> None:
        self.data, self.flip = data, flip

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        samples = self.data.__getitems__([index % len(self) for index in indices])
        return [
            (_scaled(image, self.flip and random.Random(index).random() < 0.5), label)
            for index, (image, label) in zip(indices, samples, strict=True)
        ]


class PackedImages:
    """A split of a pack. It streams: reading it by index would have each host download it all."""

    def __init__(self, source: str, split: str, size: int) -> None:
        self.source, self.split, self.size = source, split, size
        self.count = folders.open_pack(source, split).num_samples

    def __len__(self) -> int:
        return self.count

    def _transform(self, image: Image.Image) -> torch.Tensor:
        flip = self.split == "train" and random.random() < 0.5
        return _scaled(folders.square(image, self.size), flip)

    def part(self, batch_size: int, rows: Sequence[int], **options: Any) -> Any:
        """The ShardedDataset that fills these `rows` of each batch."""
        rank, world = xr.global_ordinal(), batch_size // len(rows)
        if xr.is_spmd():  # hosts that split only the model have the same rows
            rank = xr.process_index() if world == xr.process_count() else rows[0] // len(rows)
        options |= {"batch_size": len(rows), "rank": rank, "world_size": world}
        return folders.open_pack(self.source, self.split, transform=self._transform, **options)


Images = FolderImages | FakeImages | PackedImages


def loader_of(
    data: Images, batch_size: int, steps: int, rows: Sequence[int], workers: int, epoch: int = 0
) -> Iterable[Any]:
    """These `rows` of each step's batch, in as many passes over the data as `steps` takes."""
    if not isinstance(data, PackedImages):
        own = share_of_batches(len(data), batch_size, steps, rows, epoch)
        return DataLoader(data, batch_sampler=own, num_workers=workers)
    part = data.part(batch_size, rows, remainder="pad")

    def passes() -> Iterator[Any]:
        part.set_epoch(epoch)
        while True:
            yield from part.track(DataLoader(part, len(rows), num_workers=workers))

    return itertools.islice(passes(), steps)


def open_images(
    folder: str | None, size: int, fake_count: int
) -> tuple[Images, Images | None, int]:
    """The training set, the held-out set if there is one, and the number of classes."""
    if folder is None:
        return FakeImages(fake_count, size), None, FAKE_CLASSES
    if folders.is_pack(folder):
        pack = folders.open_pack(folder)
        tests = (PackedImages(folder, it, size) for it in folders.HELD_OUT if it in pack.splits)
        return PackedImages(folder, "train", size), next(tests, None), len(pack.classes)
    training, held_out, classes = folders.open_folder(folder, size)
    return FolderImages(training, flip=True), FolderImages(held_out, flip=False), len(classes)
