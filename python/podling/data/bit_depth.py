"""Scales 16-bit, 32-bit and float images to 8 bits, by the values that they hold."""

import contextlib
import dataclasses
import math
from typing import Any

import numpy as np

Levels = tuple[float, float]  # the values that become black and white

_USUAL_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_QUANTILES = 48  # an image must span half as many shades
_MOST_SORTED = 1 << 16


def checked_levels(what: str, levels: Any) -> Levels:
    with contextlib.suppress(TypeError, ValueError):
        black, white = map(float, levels.split(":") if isinstance(levels, str) else levels)
        if black < white and math.isfinite(white - black):
            return black, white
    raise ValueError(
        f"{what}: expected the value of black and a higher one of white, such as 0:4095, but "
        f"got {levels!r}."
    )


def _is_outlier(distance: float, span_of_the_rest: float) -> bool:
    return 0 < 4 * span_of_the_rest < distance


@dataclasses.dataclass(frozen=True)
class Range:
    """The values of one image or of several."""

    low: float
    high: float
    inner_low: float  # without hot pixels, or a number that stands for no data
    inner_high: float
    gap: float  # between two quantiles of the distinct values, in the faintest image

    @classmethod
    def of(cls, pixels: np.ndarray) -> "Range":
        finite = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels.ravel()
        if not finite.size:
            return cls(0, 0, 0, 0, math.inf)
        some = finite[:: finite.size // _MOST_SORTED | 1]
        values = np.unique(np.append(some, (finite.min(), finite.max()))).astype(np.float64)
        places = np.linspace(0, len(values) - 1, min(len(values), _QUANTILES))
        marks = values[places.round().astype(int)].tolist()
        low, high = inner_low, inner_high = marks[0], marks[-1]
        if len(marks) > 2:
            span = marks[-2] - marks[1]
            inner_low = marks[1] if _is_outlier(marks[1] - low, span) else low
            inner_high = marks[-2] if _is_outlier(high - marks[-2], marks[-2] - inner_low) else high
        gaps = sorted(np.diff(marks).tolist())
        gap = min(gaps[(len(gaps) - 1) // 2], (high - low) / _QUANTILES) if gaps else math.inf
        return cls(low, high, inner_low, inner_high, gap)

    def __or__(self, other: "Range") -> "Range":
        ends = zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)
        return Range(*(pick(it) for pick, it in zip((min, max, min, max, min), ends, strict=True)))

    def is_flattened_by(self, levels: Levels) -> bool:
        return self.gap * 255 / (levels[1] - levels[0]) < 0.5

    def levels(self) -> Levels:
        """A usual depth if it suits, so that data from one camera is scaled alike in any pack."""
        white = next((it for it in _USUAL_WHITES if it / 4 < self.high <= it), self.high)
        choices = [(min(self.low, 0), white), (self.low, self.high)]
        choices.append((self.inner_low, self.inner_high))
        choices = [it for it in choices if it[0] < it[1]] or [(0, 1)]
        return next((it for it in choices if not self.is_flattened_by(it)), choices[-1])


def _own_levels(pixels: np.ndarray) -> Levels:
    own, whole = Range.of(pixels), (0, 2**16 - 1)
    # A dim image among bright ones of 16 bits should stay dim.
    is_whole = own.low >= 0 and 2**12 <= own.high <= whole[1] and not own.is_flattened_by(whole)
    return whole if is_whole else own.levels()


def to_bytes(pixels: np.ndarray, levels: Levels | None) -> np.ndarray:
    """Without `levels`, the image has its own. NaN becomes black."""
    black, white = levels or _own_levels(pixels)
    scaled = (pixels.astype(np.float64) - black) * (256 / (white - black))
    return np.nan_to_num(scaled, copy=False).clip(0, 255).astype(np.uint8)
