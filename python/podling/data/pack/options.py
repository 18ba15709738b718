"""What `podling pack` can be told."""

import dataclasses
import re

from podling.data.bit_depth import Levels, checked_levels
from podling_host.storage import defaults

MOST_PIXELS = 16384


@dataclasses.dataclass(frozen=True)
class Options:
    labels: str | None = None
    file_column: str | None = None
    label_column: str | None = None
    encoding: str = defaults.ENCODING
    extensions: str | None = None
    test_fraction: float = 0.0
    video: str | None = None
    resize: str | None = None
    levels: str | None = None
    shard_size: int | str = defaults.SHARD_SIZE
    seed: int = 0
    skip_corrupt: bool = False
    skip_unlabelled: bool = False
    overwrite: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.test_fraction < 1:
            raise ValueError(
                f"--test-fraction: expected a share below 1, such as 0.1, not {self.test_fraction}."
            )
        if self.video and not self.test_fraction:
            raise ValueError("--video says how to split off a test set. Give --test-fraction too.")
        if not self.labels and (self.file_column or self.label_column or self.skip_unlabelled):
            raise ValueError("--file-column, --label-column and --skip-unlabelled need --labels.")
        self.sides()
        self.black_and_white()

    def black_and_white(self) -> Levels | None:
        return None if self.levels in (None, "each") else checked_levels("--levels", self.levels)

    def sides(self) -> tuple[int, ...]:
        """None, the shorter side, or width and height."""
        if self.resize is None:
            return ()
        found = re.fullmatch(r"(\d{1,9})(?:x(\d{1,9}))?", self.resize.strip().lower())
        sides = tuple(int(side) for side in found.groups() if side) if found else ()
        if not sides or not all(0 < side <= MOST_PIXELS for side in sides):
            raise ValueError(
                f"--resize: expected a shorter side such as 256, or a size such as 224x224, of at "
                f"most {MOST_PIXELS} pixels, but got {self.resize!r}."
            )
        return sides
