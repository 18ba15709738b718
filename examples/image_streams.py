"""Image datasets that are too large for memory: a folder read as it is needed, or fake data."""

import random
from pathlib import Path

import torch
from torch.utils.data import Dataset

from image_data import Listing, folder_listing, read_image

Sample = tuple[torch.Tensor, int]

FAKE_CLASSES = 1000


class FolderImages(Dataset[Sample]):
    """An index past the end is a later pass, and decides the flip alike in every process."""

    def __init__(self, listing: Listing, size: int, flip: bool) -> None:
        self.listing, self.size, self.flip = listing, size, flip

    def __len__(self) -> int:
        return len(self.listing)

    def __getitem__(self, index: int) -> Sample:
        path, label = self.listing[index % len(self.listing)]
        image = read_image(path, self.size) / 127.5 - 1
        return image.flip(2) if self.flip and random.Random(index).random() < 0.5 else image, label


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


Images = FolderImages | FakeImages


def open_images(
    folder: Path | None, size: int, fake_count: int
) -> tuple[Images, Images | None, int]:
    """The training set, the held-out set if there is one, and the number of classes."""
    if folder is None:
        return FakeImages(fake_count, size), None, FAKE_CLASSES
    if not folder.is_dir():
        raise ValueError(f"{folder}: no such folder")
    training, held_out, classes = folder_listing(folder)
    return FolderImages(training, size, True), FolderImages(held_out, size, False), len(classes)
