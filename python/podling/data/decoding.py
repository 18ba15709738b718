"""Turns a file's bytes into a value, by its extension. Nothing here unpickles or runs code."""

import io
import json
import re
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFile, ImageOps

from podling.data.bit_depth import Levels, to_bytes

IMAGE_EXTENSIONS = frozenset(
    ("bmp", "gif", "jfif", "jpeg", "jpg", "pbm", "pgm", "png", "ppm", "tif", "tiff", "webp")
)

# Pillow would otherwise also take PostScript, which it hands to Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF")
_WIDE_COLOUR = re.compile(r"(RGB[AX]?|LA);16([BLN])")  # as Pillow names the bytes of a file
_CLUTTER = ("__macosx", "desktop.ini", "thumbs.db", "icon\r", "$recycle.bin")


def is_clutter(path: str) -> bool:
    """Whether a file manager or archiver left it there, or it is hidden."""
    names = [name for name in path.lower().split("/") if name not in (".", "..")]
    return any(name.startswith(".") or name in _CLUTTER for name in names)


def extension_of(name: str) -> str:
    return name.rpartition(".")[2].lower()


def is_image(name: str) -> bool:
    return extension_of(name) in IMAGE_EXTENSIONS


def _open(content: bytes) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=_FORMATS)


def _upright(image: Image.Image) -> Image.Image:
    image.load()
    if "exif" in image.info:
        ImageOps.exif_transpose(image, in_place=True)
    return image


def _raw_mode(image: ImageFile.ImageFile) -> str:
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _unpacked_as(raw_mode: str, content: bytes) -> np.ndarray:
    image = _open(content)
    image.tile = [
        it._replace(args=(raw_mode, *it.args[1:]) if isinstance(it.args, tuple) else raw_mode)
        for it in image.tile
    ]
    return np.asarray(_upright(image), np.uint16)


def _deep(image: ImageFile.ImageFile, content: bytes) -> tuple[np.ndarray, Any] | None:
    """The values and any 8-bit alpha of an image that has more than 8 bits."""
    if image.mode.startswith(("I", "F")):
        return np.asarray(_upright(image)), None
    if image.tile and image.tile[0][::3] == ("ppm", ("RGB", 2**16 - 1)):
        values = np.frombuffer(content, ">u2", 3 * image.width * image.height, image.tile[0].offset)
        return values.reshape(image.height, image.width, 3), None
    if not (wide := _WIDE_COLOUR.fullmatch(_raw_mode(image))):
        return None
    if wide[1] == "LA":
        parts = _unpacked_as("RGBA", content)
        return parts[..., 0] << 8 | parts[..., 1], parts[..., 2]
    # Pillow keeps only a colour's high byte. In the other byte order, that is the low one.
    is_little = wide[2] == "L" or (wide[2] == "N" and sys.byteorder == "little")
    high = np.asarray(_upright(image), np.uint16)
    low = _unpacked_as(f"{wide[1]};16{'B' if is_little else 'L'}", content)
    return (high << 8 | low)[..., :3], high[..., 3] if wide[1] == "RGBA" else None


def deep_pixels(content: bytes) -> np.ndarray | None:
    deep = _deep(_open(content), content)
    return deep[0] if deep else None


def is_deep(content: bytes) -> bool:
    return not content.startswith(b"\xff\xd8") and deep_pixels(content) is not None


def open_image(
    content: bytes, at_least: int | None = None, levels: Levels | None = None
) -> Image.Image:
    """Upright and in RGB. With `at_least`, a JPEG may be decoded smaller, down to that side."""
    opened = _open(content)
    if at_least:
        opened.draft(None, (at_least, at_least))
    if deep := _deep(opened, content):
        image = Image.fromarray(to_bytes(deep[0], levels))
        if deep[1] is not None:
            image.putalpha(Image.fromarray(deep[1].astype(np.uint8)))
    else:
        image = _upright(opened)
    if image.mode == "RGB":
        return image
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
    **dict.fromkeys(("cls", "cls2", "index"), int),
    **dict.fromkeys(("txt", "text"), lambda content: content.decode("utf-8-sig")),
    **dict.fromkeys(("npy", "npz"), _arrays),
    "json": json.loads,
}


def unreadable(what: str, name: str, error: Exception) -> ValueError:
    reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
    kind = "image" if is_image(name) else f".{extension_of(name)} file"
    return ValueError(f"{what} is not a readable {kind} ({reason}). Replace or remove it.")


def decode(name: str, content: bytes, what: str, levels: Levels | None = None) -> Any:
    """Files of other kinds stay bytes."""
    decoder = _DECODERS.get(extension_of(name))
    try:
        if is_image(name):
            return open_image(content, levels=levels)
        return decoder(content) if decoder else content
    except Exception as error:  # Pillow's plugins raise nearly every kind
        raise unreadable(what, name, error) from None
