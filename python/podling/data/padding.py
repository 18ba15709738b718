"""Batches sequences of any length into a few shapes, so that a few programs serve them all."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

_POWERS_OF_TWO = tuple(1 << n for n in range(4, 25))
# Hugging Face's losses skip this label, and its masks must hide the padding.
_USUAL_VALUES: dict[str | int, float] = {"labels": -100, "attention_mask": 0, "token_type_ids": 0}


def _is_sequence(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.ndim > 0
    return isinstance(value, list) and all(isinstance(it, int | float) for it in value[:1])


class PadCollator:
    """A DataLoader's `collate_fn` that pads each sequence to the smallest bucket that holds the
    batch's longest. A sample is a tensor, an array or a list of numbers, or a dict or tuple that
    holds such. `values` overrides `value` for some of its keys or positions, and `keys` names the
    only ones to pad."""

    def __init__(
        self,
        buckets: Iterable[int] = _POWERS_OF_TWO,
        *,
        value: float = 0,
        values: Mapping[str | int, float] | None = None,
        keys: Iterable[str | int] | None = None,
        side: str = "right",
    ) -> None:
        self.buckets = sorted(set(buckets))
        if not self.buckets or self.buckets[0] < 1 or side not in ("left", "right"):
            raise ValueError(
                "PadCollator: expected lengths above 0 and the side 'left' or 'right', but got "
                f"{self.buckets} and {side!r}."
            )
        self._value, self._values, self._side = value, {**_USUAL_VALUES, **(values or {})}, side
        self._keys = None if keys is None else {keys} if isinstance(keys, str) else set(keys)

    def _pad(self, samples: Sequence[Any], key: str | int | None) -> torch.Tensor:
        rows = [torch.as_tensor(sample) for sample in samples]
        longest = max(rows, key=len)
        if len(longest) > self.buckets[-1]:
            raise ValueError(
                f"PadCollator: a sequence has length {len(longest)}, but the largest bucket is "
                f"{self.buckets[-1]}. Truncate it, or add a larger bucket."
            )
        length = self.buckets[bisect.bisect_left(self.buckets, len(longest))]
        value = self._value if key is None else self._values.get(key, self._value)
        dtype = longest.dtype
        for row in filter(len, rows):  # an empty list has no dtype of its own
            dtype = torch.promote_types(dtype, row.dtype)
        batch = torch.full((len(rows), length, *longest.shape[1:]), value, dtype=dtype)
        for padded, row in zip(batch, rows, strict=True):
            if len(row) and row.shape[1:] != longest.shape[1:]:
                raise ValueError(
                    "PadCollator: sequences may differ only in their first dimension, but got "
                    f"{list(row.shape)} and {list(longest.shape)}."
                )
            if len(row):
                start = length - len(row) if self._side == "left" else 0
                padded[start : start + len(row)] = row
        return batch

    def _collate(self, samples: Sequence[Any], key: str | int | None) -> Any:
        first = samples[0]
        if _is_sequence(first):
            if key is None or self._keys is None or key in self._keys:
                return self._pad(samples, key)
            return torch.stack([torch.as_tensor(sample) for sample in samples])
        if isinstance(first, Mapping):
            return {name: self._collate([it[name] for it in samples], name) for name in first}
        if isinstance(first, tuple | list):
            columns = enumerate(zip(*samples, strict=True))
            fields = [self._collate(column, position) for position, column in columns]
            return type(first)(*fields) if hasattr(first, "_fields") else fields
        return default_collate(list(samples))

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self._collate(samples, None)
