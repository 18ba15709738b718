"""Usually imported as `xu`."""

from typing import Any

from podling_host.base.environment import getenv_as as getenv_as


class SampleGenerator:
    """Yields `data` `sample_count` times in each pass, to measure a model without its input."""

    def __init__(self, data: Any, sample_count: int) -> None:
        if sample_count < 0:
            raise ValueError(f"SampleGenerator: expected a count from 0, but got {sample_count}.")
        self._data, self._count, self._given = data, sample_count, 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "SampleGenerator":
        return SampleGenerator(self._data, self._count)

    def __next__(self) -> Any:
        if self._given >= self._count:
            raise StopIteration
        self._given += 1
        return self._data
