"""A loader that repeats one batch, for measuring a model without its input pipeline."""

from typing import Any


class SampleGenerator:
    """Yields `data` `sample_count` times in each pass."""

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
