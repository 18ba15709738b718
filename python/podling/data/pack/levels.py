"""Finds one scale for all of a source's images that have more than 8 bits."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

from podling.data import decoding
from podling.data.bit_depth import Levels, Range
from podling.data.pack.members import read
from podling.data.pack.options import Options
from podling.data.pack.progress import log

_MAY_BE_DEEP = ("png", "tif", "tiff", "pgm", "ppm")
_THREADS = 8


def _range_of(url: str) -> Range | None:
    content = read(url)
    try:
        pixels = decoding.deep_pixels(content)
    except Exception:  # packing it will report that
        return None
    return None if pixels is None else Range.of(pixels)


def _scan_levels(urls: list[str]) -> Levels | None:
    log("Some images have more than 8 bits. Reading them all, to scale them alike.")
    urls = [url for url in urls if decoding.extension_of(url) in _MAY_BE_DEEP]
    with ThreadPoolExecutor(_THREADS) as pool:
        found = zip(urls, pool.map(_range_of, urls), strict=True)
        ranges = {url: it for url, it in found if it}
    if not ranges:
        return None
    whole = functools.reduce(Range.__or__, ranges.values())
    black, white = levels = whole.levels()
    if flat := [url for url, it in ranges.items() if it.is_flattened_by(levels)]:
        raise ValueError(
            f"the images hold values from {whole.low:g} to {whole.high:g}, so in 8 bits "
            f"{len(flat):,} would be nearly blank, such as {flat[0]} ({ranges[flat[0]].low:g} to "
            f"{ranges[flat[0]].high:g}). Give --levels each to scale every image by its own "
            f"values, or name black and white for all, as in --levels={black:g}:{white:g}."
        )
    log(f"{black:g} becomes black and {white:g} white (see --levels).")
    return levels


class LazyLevels:
    """The source is surveyed when the first such image turns up, as most sources have none."""

    def __init__(self, urls: list[str], options: Options) -> None:
        self._urls, self._lock = urls, threading.Lock()
        self._error: Exception | None = None
        self._is_settled = options.levels is not None
        self.found = options.black_and_white()

    def levels(self) -> Levels | None:
        """None if each image has its own."""
        with self._lock:
            if not self._is_settled:
                self._is_settled = True
                try:
                    self.found = _scan_levels(self._urls)
                except Exception as error:  # the other readers must not survey again
                    self._error = error
        if self._error:
            raise self._error
        return self.found
