"""Image datasets that are too large for memory: a folder or a pack, read as needed, or noise."""

import functools
import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, Subset

import remote
import torch_xla.runtime as xr
from image_data import HELD_OUT_FOLDERS, Listing, folder_listing, read_image, square
from podling.data import RemoteFolder
from sampling import hold_out, share_of_batches
from torch_xla.utils import gcsfs

Sample = tuple[torch.Tensor, int]

FAKE_CLASSES = 1000


def _scaled(image: torch.Tensor, flip: bool) -> torch.Tensor:
    return (image.flip(2) if flip else image) / 127.5 - 1


def _flips(index: int) -> bool:
    return random.Random(index).random() < 0.5


class FolderImages(Dataset[Sample]):
    """An index past the end is a later pass, and decides the flip alike in every process."""

    def __init__(self, listing: Listing, size: int, flip: bool) -> None:
        self.listing, self.size, self.flip = listing, size, flip

    def __len__(self) -> int:
        return len(self.listing)

    def __getitem__(self, index: int) -> Sample:
        path, label = self.listing[index % len(self.listing)]
        return _scaled(read_image(path, self.size), self.flip and _flips(index)), label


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


class RemoteImages(Dataset[Sample]):
    """As FolderImages, from a RemoteFolder or a part of one, which fetches a batch at a time."""

    def __init__(self, data: RemoteFolder | Subset[Any], flip: bool) -> None:
        self.data, self.flip = data, flip

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Sample:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Sample]:
        samples = self.data.__getitems__([index % len(self) for index in indices])
        return [
            (_scaled(image, self.flip and _flips(index)), label)
            for index, (image, label) in zip(indices, samples, strict=True)
        ]


class PackedImages:
    """A split of a pack. It streams: reading it by index would have each host download it all."""

    def __init__(self, source: remote.Location, split: str, size: int) -> None:
        self.source, self.split, self.size = source, split, size
        self.count = remote.open_pack(source, split).num_samples

    def __len__(self) -> int:
        return self.count

    def _transform(self, image: Image.Image) -> torch.Tensor:
        return _scaled(square(image, self.size), self.split == "train" and random.random() < 0.5)

    def part(self, batch_size: int, rows: Sequence[int], **options: Any) -> Any:
        """The ShardedDataset that fills these `rows` of each batch."""
        rank, world = xr.global_ordinal(), batch_size // len(rows)
        if xr.is_spmd():  # hosts that split only the model have the same rows
            rank = xr.process_index() if world == xr.process_count() else rows[0] // len(rows)
        options |= {"batch_size": len(rows), "rank": rank, "world_size": world}
        return remote.open_pack(self.source, self.split, transform=self._transform, **options)


Images = FolderImages | FakeImages | RemoteImages | PackedImages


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


def _remote_images(url: str, size: int) -> tuple[Images, Images, int]:
    folder = functools.partial(RemoteFolder, transform=functools.partial(square, size=size))
    inside = {it.path.rpartition("/")[2].lower(): it.path for it in gcsfs.list(url) if it.isdir}
    test = next((inside[name] for name in HELD_OUT_FOLDERS if name in inside), None)
    # Beside `car` and `boat`, a folder of images named `train` is a class.
    is_split = "train" in inside and any(it.isdir for it in gcsfs.list(inside["train"]))
    data = folder(inside["train"] if is_split else url)
    if not (is_split and test):
        training, held_out = (
            Subset(data, it.tolist()) for it in hold_out(torch.tensor(data.targets))
        )
        return RemoteImages(training, True), RemoteImages(held_out, False), len(data.classes)
    tests = folder(test)
    if unknown := set(tests.classes) - set(data.classes):
        raise ValueError(f"{test}/{min(unknown)}: this class has no training images")
    tests.target_transform = [data.class_to_idx[name] for name in tests.classes].__getitem__
    return RemoteImages(data, True), RemoteImages(tests, False), len(data.classes)


def open_images(
    folder: remote.Location | None, size: int, fake_count: int
) -> tuple[Images, Images | None, int]:
    """The training set, the held-out set if there is one, and the number of classes."""
    if folder is None:
        return FakeImages(fake_count, size), None, FAKE_CLASSES
    if remote.is_pack(folder):
        pack = remote.open_pack(folder)
        tests = (PackedImages(folder, it, size) for it in HELD_OUT_FOLDERS if it in pack.splits)
        return PackedImages(folder, "train", size), next(tests, None), len(pack.classes)
    if isinstance(folder, str):
        return _remote_images(folder, size)
    if not folder.is_dir():
        raise ValueError(f"{folder}: no such folder")
    training, held_out, classes = folder_listing(folder)
    return FolderImages(training, size, True), FolderImages(held_out, size, False), len(classes)
