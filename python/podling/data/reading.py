"""Reads a worker's samples of a pass, with their shards downloaded ahead."""

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import get_worker_info

from podling.data import layout, order
from podling.data.cache import Cache
from podling.data.samples import SampleDecoder
from podling.data.shards import Shard
from podling_host.base.sizes import decimal_size


@dataclasses.dataclass(frozen=True)
class Reader:
    shards: list[Shard]
    cache: Cache
    decoder: SampleDecoder
    is_masked: bool  # each sample ends with whether it is real

    def may_prefetch(self, neighbours: int, at_a_time: int) -> bool:
        sizes = [shard.tar_size for shard in self.shards if shard.is_cached]
        tables = sum(it.entry.table_size if it.entry else it.size // 10 for it in self.shards)
        if not sizes or sum(sizes) + tables + 8192 * (len(sizes) + 1) <= self.cache.size:
            return bool(sizes)
        # Workers that are passing from one window to the next read both.
        window = neighbours * at_a_time * max(sizes)
        if self.cache.size < 2 * window:
            raise ValueError(
                f"ShardedDataset: {neighbours} rank(s) on this host that each read "
                f"{at_a_time} shard(s) of up to {decimal_size(max(sizes))} at a time need a cache "
                f"of {decimal_size(2 * window)}, but it has {decimal_size(self.cache.size)}. "
                "Raise cache_size, lower shuffle_shards, or pack with a smaller --shard-size."
            )
        return self.cache.size >= 3 * window

    def _prefetch(self, numbers: list[int], stopped: threading.Event) -> None:
        for number in numbers:
            if not stopped.is_set():
                with contextlib.suppress(OSError, ValueError):  # reading it will raise
                    self.shards[number].prefetch(self.cache)

    def samples(self, windows: Iterator[order.Window], step: int, prefetch: bool) -> Iterator[Any]:
        info = get_worker_info()
        worker, workers = (info.id, info.num_workers) if info else (0, 1)
        stopped, passed = threading.Event(), 0
        try:
            for window, following in itertools.pairwise(itertools.chain(windows, [None])):
                assert window is not None
                if prefetch:
                    needed = [it.shards.tolist() for it in (window, following) if it]
                    work = (list(dict.fromkeys(itertools.chain(*needed))), stopped)
                    threading.Thread(
                        None, self._prefetch, "podling-prefetch", work, daemon=True
                    ).start()
                # A DataLoader asks its workers for a batch each in turn.
                batches = (passed + np.arange(len(window.rows))) // step
                passed += len(window.rows)
                yield from self._read(window.select(batches % workers == worker))
        finally:
            stopped.set()

    def _read(self, window: order.Window) -> Iterator[Any]:
        tables: dict[int, list[layout.Row]] = {}
        for number, row, seed in zip(*(it.tolist() for it in window[:3]), strict=True):
            shard = self.shards[number]
            if number not in tables:
                tables[number] = shard.rows(self.cache)
            members = shard.read(self.cache, tables[number][row])
            values = self.decoder.values(members, tables[number][row]["key"], shard.url, seed)
            if self.is_masked:
                values.append(window.real)
            yield tuple(values) if len(values) > 1 else values[0]
