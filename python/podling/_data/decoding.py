"""Turns a file's bytes into a value, by its extension. Nothing here unpickles or runs code."""

import contextlib
import io
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

IMAGE_EXTENSIONS = frozenset(
    ("bmp", "gif", "jfif", "jpeg", "jpg", "pbm", "pgm", "png", "ppm", "tif", "tiff", "webp")
)

# Pillow would otherwise also take PostScript, which it hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_SEGMENT = struct.Struct(">HHBHHB")  # its marker and length, and then as a frame's header goes on
_JPEG_FRAMES = (0xFFC0, 0xFFC2)  # baseline and progressive
_JPEG_TABLES = (0xFFC4, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFFE)  # with the JFIF header and comments
_JPEG_SCAN = 0xFFDA
_CLUTTER = ("__macosx", "desktop.ini", "thumbs.db", "icon\r", "$recycle.bin")


def is_clutter(path: str) -> bool:
    """Whether a file manager or archiver left it there, or it is hidden."""
    names = [name for name in path.lower().split("/") if name not in (".", "..")]
    return any(name.startswith(".") or name in _CLUTTER for name in names)


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image(name: str) -> bool:
    return extension_of(name) in IMAGE_EXTENSIONS


def _plain_jpeg_size(content: bytes) -> tuple[int, int] | None:
    """Width and height, if it is a JPEG of three 8-bit channels with no EXIF or the like."""
    place, size = 2, None
    while content.startswith(b"\xff\xd8") and place + 10 <= len(content):
        marker, length, bits, height, width, channels = _SEGMENT.unpack_from(content, place)
        if marker == _JPEG_SCAN:
            return size
        if marker in _JPEG_FRAMES and not size and (bits, channels) == (8, 3):
            size = (width, height)
        elif marker not in _JPEG_TABLES or length < 2:
            break
        place += 2 + length
    return None


def open_image(content: bytes, at_least: int | None = None) -> Image.Image:
    """Upright and in RGB. With `at_least`, a JPEG may be decoded smaller, down to that side."""
    size = None if at_least else _plain_jpeg_size(content)
    if size and 0 < size[0] * size[1] <= (Image.MAX_IMAGE_PIXELS or 1 << 32):
        # The same decoder, without `open`, which takes a quarter of a video frame's time.
        with contextlib.suppress(ValueError):  # `open` says what is wrong
            return Image.frombytes("RGB", size, content, "jpeg", "RGB", "")
    image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
    if at_least:
        image.draft(None, (at_least, at_least))
    image.load()
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode == "RGB":
        return image
    if image.mode.startswith("I"):  # converting 16-bit grey would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:  # the colour of a transparent pixel is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def as_tensor(value: Any) -> Any:
    """An image as uint8 [3, height, width], which a DataLoader can batch."""
    if isinstance(value, Image.Image):
        return torch.from_numpy(np.array(value)).permute(2, 0, 1)
    return value


def _arrays(content: bytes) -> Any:
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else dict(loaded)


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    **dict.fromkeys(IMAGE_EXTENSIONS, open_image),
    **dict.fromkeys(("cls", "cls2", "index"), int),
    **dict.fromkeys(("txt", "text"), lambda content: content.decode("utf-8-sig")),
    **dict.fromkeys(("npy", "npz"), _arrays),
    "json": json.loads,
}


def unreadable(what: str, name: str, error: Exception) -> ValueError:
    reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
    kind = "image" if is_image(name) else f".{extension_of(name)} file"
    return ValueError(f"{what} is not a readable {kind} ({reason}). Replace or remove it.")


def decode(name: str, content: bytes, what: str) -> Any:
    """Files of other kinds stay bytes."""
    decoder = _DECODERS.get(extension_of(name))
    try:
        return decoder(content) if decoder else content
    except Exception as error:  # Pillow's plugins raise nearly every kind
        raise unreadable(what, name, error) from None
