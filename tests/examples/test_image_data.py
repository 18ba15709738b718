import gzip
import struct

import numpy as np
import pytest
from PIL import Image

from common.images import load_images


def idx_bytes(values):
    array = np.asarray(values, np.uint8)
    return (
        struct.pack(f">3sB{array.ndim}I", b"\0\0\x08", array.ndim, *array.shape) + array.tobytes()
    )


IDX_FILES = {
    "train-images-idx3-ubyte": idx_bytes(np.arange(18).reshape(3, 2, 3)),
    "train-labels-idx1-ubyte": idx_bytes([7, 3, 7]),
    "t10k-images-idx3-ubyte": idx_bytes([[[250, 251, 252], [253, 254, 255]]]),
    "t10k-labels-idx1-ubyte": idx_bytes([7]),
}


def write_files(folder, files):
    for name, content in files.items():
        if content is not None:
            (folder / name).write_bytes(content)
    return str(folder)


def write_images(folder, images):
    for name, image in images.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(folder / name)
    return str(folder)


def grey(level):
    return Image.new("L", (8, 8), level)


def colours(samples):
    return samples.images[:, :, 0, 0].tolist()


def test_the_default_digits_are_split_evenly_and_shuffled():
    data = load_images("digits")
    assert data.training.images.shape == (4000, 1, 28, 28)
    assert data.training.images.max() == 255
    assert data.held_out.labels.bincount().tolist() == [100] * 10
    assert len(data.training.labels[:100].unique()) == 10


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (lambda name: name.replace("-idx", ".idx").upper(), bytes),
        (lambda name: "emnist-" + name.replace("t10k", "test"), bytes),
    ],
    ids=["plain", "gzip", "unpacked-by-a-browser", "dotted-upper-case", "prefixed"],
)
def test_idx_files(tmp_path, rename, pack):
    data = load_images(write_files(tmp_path, {rename(k): pack(v) for k, v in IDX_FILES.items()}))
    assert data.classes == ["3", "7"]
    assert data.training.images[1].tolist() == [[[6, 7, 8], [9, 10, 11]]]
    assert data.training.labels.tolist() == [1, 0, 1]
    assert data.held_out.images.tolist() == [[[[250, 251, 252], [253, 254, 255]]]]
    assert data.held_out.labels.tolist() == [1]


def test_idx_files_without_a_test_set_are_split(tmp_path):
    files = {name: content for name, content in IDX_FILES.items() if name.startswith("train")}
    data = load_images(write_files(tmp_path, files))
    assert sorted(data.training.labels.tolist()) == [0, 1]
    assert data.held_out.labels.tolist() == [1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train-labels-idx1-ubyte", idx_bytes([7, 3, 7])[:-1], "needs 3 bytes, but it has 2"),
        ("train-labels-idx1-ubyte", idx_bytes([7, 3, 7])[:6], "truncated within its header"),
        ("train-labels-idx1-ubyte", gzip.compress(idx_bytes([7, 3, 7]))[:-9], "gzip data is trunc"),
        ("train-labels-idx1-ubyte", b"<html>Not found</html>", "not an IDX file"),
        ("train-labels-idx1-ubyte", idx_bytes([7, 3]), "expected 3 labels"),
        ("train-labels-idx1-ubyte", idx_bytes([7, 7, 7]), "only the class '7'"),
        ("train-labels-idx1-ubyte", None, "no labels file goes with it"),
        ("train-images-idx3-ubyte", idx_bytes([7, 3, 7]), r"expected images, got shape \[3\]"),
        ("t10k-images-idx3-ubyte", idx_bytes([[[1]]]), r"but the test images \[1, 1, 1\]"),
        ("t10k-labels-idx1-ubyte", idx_bytes([5]), "test label 5 has no training images"),
        ("other-labels-idx1-ubyte", idx_bytes([5]), "expected one training set"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_idx_files(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=message):
        load_images(write_files(tmp_path, IDX_FILES | {name: content}))


def test_an_image_folder_with_mixed_sizes_modes_and_clutter(tmp_path):
    images = {
        "Train/cat/1.PNG": Image.new("RGB", (40, 9), (10, 20, 30)),
        "Train/cat/2.JPG": Image.new("L", (5, 17), 128),
        "Train/cat/3.png": Image.new("RGBA", (8, 8), (0, 0, 0, 0)),
        "Train/dog/4.png": Image.new("I;16", (8, 8), 0x4000),
        "Train/dog/more/5.gif": Image.new("RGB", (8, 8), (255, 0, 0)).convert("P"),
        "Test/dog/6.bmp": grey(6),
    }
    write_images(tmp_path, images)
    clutter = [".DS_Store", "Train/.DS_Store", "Train/cat/._1.PNG", "Train/cat/Thumbs.db"]
    data = load_images(write_files(tmp_path, dict.fromkeys(clutter, b"clutter")), image_size=12)
    assert data.classes == ["cat", "dog"]
    assert data.training.images.shape == (5, 3, 12, 12)
    assert colours(data.training) == [[10, 20, 30], [128] * 3, [255] * 3, [64] * 3, [255, 0, 0]]
    assert data.training.labels.tolist() == [0, 0, 0, 1, 1]
    assert colours(data.held_out) == [[6, 6, 6]]
    assert data.held_out.labels.tolist() == [1]


@pytest.mark.parametrize("prefix", ["", "train/"])
def test_an_image_folder_without_a_test_set_is_split(tmp_path, prefix):
    levels = {"car": 0, "train": 1}
    images = {f"{prefix}{name}/{i}.png": grey(levels[name]) for name in levels for i in range(5)}
    data = load_images(write_images(tmp_path, images))
    assert data.classes == ["car", "train"]
    assert (len(data.training), len(data.held_out)) == (8, 2)
    assert data.training.images[:, 0, 0, 0].tolist() == data.training.labels.tolist()


def test_a_photo_is_turned_upright(tmp_path):
    write_images(tmp_path, {"train/b/1.png": grey(0), "train/c/1.png": grey(0)})
    photo, exif = grey(0), Image.Exif()
    photo.putpixel((7, 7), 200)
    exif[0x0112] = 3  # orientation: upside down
    (tmp_path / "val/b").mkdir(parents=True)
    photo.save(tmp_path / "val/b/1.png", exif=exif)
    assert colours(load_images(str(tmp_path), image_size=8).held_out) == [[200, 200, 200]]


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "expected IDX files, or a subfolder of images for each class"),
        (["1.png", "2.png"], "a subfolder of images for each class"),
        (["cat/1.png", "cat/2.png"], "only the class 'cat'"),
        (["cat/1.png", "dog/.hidden.png"], "dog: this class has no images"),
        (["train/a/1.png", "train/b/1.png", "test/c/1.png"], "c: this class has no training"),
    ],
)
def test_bad_image_folders(tmp_path, names, message):
    with pytest.raises(ValueError, match=message):
        load_images(write_images(tmp_path, dict.fromkeys(names, grey(0))))


@pytest.mark.parametrize("kept_bytes", [0, 45])
def test_a_corrupt_image_is_named(tmp_path, kept_bytes):
    write_images(tmp_path, dict.fromkeys(["cat/1.png", "dog/2.png", "dog/3.png"], grey(0)))
    path = tmp_path / "dog/2.png"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(ValueError, match=r"2\.png is not a readable image"):
        load_images(str(tmp_path))
