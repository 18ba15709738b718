"""Makes a tar member of a source file: reads, checks, resizes and names it."""

import errno
import io
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

from PIL import Image, ImageOps

from podling.data import decoding, layout
from podling.data.bit_depth import Levels
from podling_host.storage import urls

_DRIVE_ERRORS = (errno.EIO, errno.ENOTCONN)


class Member(NamedTuple):
    field: str
    content: bytes
    is_deep: bool = False  # the source is an image of more than 8 bits


def read(url: str) -> bytes:
    def cat(fs: Any, path: str) -> bytes:
        try:
            return fs.cat_file(path)
        except OSError as error:
            if error.errno in _DRIVE_ERRORS:  # how a mounted drive reports the network's faults
                raise ConnectionError(str(error)) from None
            raise

    return urls.attempt(url, "read", cat)


def _resized(image: Image.Image, sides: tuple[int, ...]) -> Image.Image:
    if len(sides) == 2:
        return ImageOps.fit(image, (sides[0], sides[1]), Image.Resampling.LANCZOS)
    scale = sides[0] / min(image.size)
    size = (round(image.width * scale), round(image.height * scale))
    return image.resize(size, Image.Resampling.LANCZOS) if scale < 1 else image


def prepare(
    url: str, sides: tuple[int, ...], levels: Callable[[], Levels | None]
) -> Member | ValueError:
    """Every image is decoded, to find a corrupt one now."""
    content, name = read(url), url.rpartition("/")[2]
    field = decoding.extension_of(name) if "." in name else "bin"
    if not decoding.is_image(field):
        return Member(f"file.{field}" if field == layout.LABEL else field, content)
    try:
        is_deep = decoding.is_deep(content)
    except Exception as error:
        return decoding.unreadable(url, name, error)
    scale = levels() if is_deep else None
    try:
        image = decoding.open_image(content, 2 * max(sides) if sides else 8, scale)
    except Exception as error:
        return decoding.unreadable(url, name, error)
    is_jpeg = field in ("jpg", "jpeg", "jfif")
    if not sides or (len(sides) == 1 and min(image.size) <= sides[0]):
        return Member("jpg" if is_jpeg else field, content, is_deep)
    file = io.BytesIO()
    _resized(image, sides).save(file, "JPEG", quality=95)
    return Member("jpg", file.getvalue(), is_deep)


def key_for(name: str, used: set[str]) -> str:
    """WebDataset takes all after a name's first dot for the field."""
    name = unicodedata.normalize("NFC", name.encode(errors="replace").decode())
    folder, slash, base = name.rpartition("/")
    key = first = folder + slash + (base.rpartition(".")[0] or base).replace(".", "_")
    if key.startswith("__"):  # as WebDataset's own notes do
        key = first = f"~{key}"
    while key in used:
        key = f"{first}~{len(used)}" if key == first else f"{key}~"
    used.add(key)
    return key
