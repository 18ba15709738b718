"""Images of more than 8 bits."""

import io
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from podling.data import RemoteFolder, ShardedDataset, decoding
from podling.data.pack.options import Options
from podling.data.pack.writer import pack
from support.shards import write_files

RAMP = np.tile(np.arange(256), (16, 1))


def saved(pixels, dtype=np.uint16, kind="TIFF"):
    Image.fromarray(np.asarray(pixels).astype(dtype)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def wide_png(pixels):
    """Pillow writes no colours of 16 bits."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBB3x", width, height, 16, {2: 4, 3: 2, 4: 6}[channels])
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(it) - 4) + it + struct.pack(">I", zlib.crc32(it))
        for it in (b"IHDR" + header, b"IDAT" + rows, b"IEND")
    )


def wide_tiff(pixels, order, is_compressed):
    strip = pixels.astype(f"{order}u2").tobytes()
    strip = zlib.compress(strip) if is_compressed else strip
    tags = {256: pixels.shape[1], 257: len(pixels), 258: 16, 259: 8 if is_compressed else 1}
    tags |= {262: 2, 273: 8 + 2 + 12 * 8 + 4, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, it) for tag, it in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return head + entries + bytes(4) + strip


def packed(tmp_path, files, **options):
    pack(write_files(tmp_path / "source", files), tmp_path / "pack", Options(**options))
    return tmp_path / "pack"


def rows(url, **options):
    data = ShardedDataset(url, fields=("image", "__key__"), **options)
    return {key: image[0, -1].numpy().astype(int) for image, key in data}


def with_corner(pixels, value):
    pixels = pixels.astype(float)
    pixels[0, 0] = value
    return pixels


@pytest.mark.parametrize(
    "content",
    [
        saved(RAMP / 255, np.float32),
        saved(RAMP, np.float32),
        saved(RAMP / 1e5, np.float32),
        saved(RAMP / 127.5 - 1, np.float32),
        saved(with_corner(RAMP / 255, np.nan), np.float32),
        saved(with_corner(RAMP, -3e38), np.float32),
        saved(RAMP, np.int32),
        saved(RAMP * 10**6, np.int32),
        saved(RAMP, kind="PNG"),
        saved(RAMP * 16, kind="PNG"),
        saved(RAMP * 257, kind="PNG"),
        saved(RAMP + 29000),
        saved(with_corner(RAMP, 65535)),
    ],
    ids=range(13),
)
@pytest.mark.parametrize("resize", [None, "256x8"])
def test_a_ramp_goes_from_black_to_white(tmp_path, content, resize):
    (row,) = rows(packed(tmp_path, {"a.tif": content}, resize=resize)).values()
    assert abs(row - RAMP[0]).max() <= 6  # an outlier takes one of 48 quantiles with it


def test_colours_keep_their_low_bytes():
    shades = np.stack([RAMP, 255 - RAMP, RAMP // 2], -1)
    values, opaque = shades * 16, np.full((16, 256, 1), 65535)
    files = [wide_png(values), wide_png(np.dstack([values, opaque]))]
    files += [wide_tiff(values, order, zipped) for order in "<>" for zipped in (False, True)]
    files.append(b"P6 256 16 65535\n" + values.astype(">u2").tobytes())
    for content in files:
        assert np.array_equal(decoding.open_image(content), shades)
    opaque[0] = 0
    grey = np.asarray(decoding.open_image(wide_png(np.dstack([values[..., 0], opaque]))))
    assert (grey[0] == 255).all()
    assert np.array_equal(grey[1:, :, 2], RAMP[1:])


@pytest.mark.parametrize("resize", [None, "256x8"])
def test_all_images_of_a_pack_share_a_scale(tmp_path, resize):
    files = {"train/dim.png": saved(RAMP * 4), "test/bright.png": saved(RAMP * 16)}
    dest = packed(tmp_path, files, resize=resize)
    assert abs(rows(dest)["train/dim"] - RAMP[0] // 4).max() <= 1
    assert abs(rows(dest, split="test")["test/bright"] - RAMP[0]).max() <= 1


def test_a_scale_that_would_blank_an_image_is_refused(tmp_path):
    dest = packed(tmp_path, {"faint.png": saved(RAMP)})
    files = {"bright.png": saved(RAMP * 16)}
    with pytest.raises(ValueError, match=r"nearly blank, such as .*faint\.png.*--levels each"):
        packed(tmp_path, files, overwrite=True)
    assert list(rows(dest)) == ["faint"]
    each = rows(packed(tmp_path, files, levels="each", overwrite=True))
    assert each["faint"].tolist() == each["bright"].tolist() == list(range(256))
    alike = rows(packed(tmp_path, files, levels="0:4095", overwrite=True))
    assert (alike["faint"].max(), alike["bright"].max()) == (15, 255)
    assert rows(dest, levels=(0, 1023))["faint"].max() == 63
    with pytest.raises(ValueError, match=r"--levels: expected .* got '9:1'"):
        Options(levels="9:1")


def test_a_pack_that_goes_on_has_one_scale(tmp_path):
    files = {f"{i}.png": saved(RAMP * 16) for i in range(3)}
    dest = packed(tmp_path, files, resize="256x8", shard_size=2000, levels="0:65535")
    (dest / "index.json").rename(dest / "packing.json")
    resumed = rows(packed(tmp_path, files={}, resize="256x8", shard_size=2000))
    assert [abs(row - RAMP[0]).max() <= 1 for row in resumed.values()] == [True] * 3


def test_a_folder_is_scaled_image_by_image_or_as_told(tmp_path):
    write_files(tmp_path, {"a/1.png": saved(RAMP * 16)})
    assert RemoteFolder(tmp_path)[0][0][0, 0].tolist() == list(range(256))
    assert RemoteFolder(tmp_path, levels=(0, 65535))[0][0].max() == 15


def test_a_pack_of_version_1_that_names_no_levels():
    data = ShardedDataset(Path(__file__).parent / "pack-v1-deep", fields=("__key__", "image"))
    brightest = {key: int(image.max()) for key, image in data}
    assert brightest == {"8": 255, "16": 255, "dim": 31, "12in16": 255, "float": 255}
