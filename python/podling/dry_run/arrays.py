"""The arrays of a program, and how much of each one device holds."""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from podling import _engine


def element_bytes(dtype: str) -> int:
    """Of a dtype as StableHLO spells it."""
    bits = int(re.findall(r"\d+", dtype)[0])
    return max(bits // 8, 1) * (2 if dtype.startswith("complex") else 1)


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    shard_shape: tuple[int, ...]
    on_host: bool = False

    @property
    def shard_bytes(self) -> int:
        return 0 if self.on_host else math.prod(self.shard_shape) * element_bytes(self.dtype)

    def split(self, tiles: Sequence[int]) -> "Array":
        parts = zip(self.shape, tiles or [1] * len(self.shape), strict=True)
        return replace(self, shard_shape=tuple(-(-size // count) for size, count in parts))


def arrays_of(arrays: Iterable[_engine.ProgramArray]) -> list[Array]:
    return [Array(it.dtype, tuple(it.shape), tuple(it.shard_shape), it.on_host) for it in arrays]
