"""Which samples a rank reads in an epoch, and in which order. It depends on no worker count.

The shards are shuffled, and so are the samples within each. That row is cut into one stretch per
rank, so a rank needs few shards besides its own. A rank takes its pieces of shards a few at a time,
as a window, and draws from them at random, from each in order. What any number of steps leaves is
therefore again a list of pieces, which another number of ranks can share.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

# Each world size that has run in this epoch, and the samples that each of its ranks consumed.
Stages = tuple[tuple[int, int], ...]

_SHARDS, _SAMPLES, _DRAWS, _SEEDS, _AGAIN = range(5)


class Piece(NamedTuple):
    shard: int
    start: int
    stop: int


class Window(NamedTuple):
    """Consecutive samples of a rank, as arrays of one length."""

    shards: np.ndarray
    rows: np.ndarray
    seeds: np.ndarray
    real: bool  # else they are padding

    def select(self, which: slice | np.ndarray) -> "Window":
        return Window(self.shards[which], self.rows[which], self.seeds[which], self.real)


def size_of(pieces: Sequence[Piece]) -> int:
    return sum(piece.stop - piece.start for piece in pieces)


def length(total: int, world: int, start: int, batch_size: int, pad: bool) -> int:
    """Where every rank stops, having begun at `start`, when they share `total` samples."""
    if pad:
        return start + max(0, -(-(-(-total // world) - start) // batch_size)) * batch_size
    return start + max(0, (total // world - start) // batch_size) * batch_size


def share_size(total: int, rank: int, world: int) -> int:
    return (rank + 1) * total // world - rank * total // world


def _shares(pieces: Sequence[Piece], world: int) -> list[list[Piece]]:
    total, passed, rank = size_of(pieces), 0, 0
    shares: list[list[Piece]] = [[] for _ in range(world)]
    for shard, start, stop in pieces:
        while start < stop:
            room = (rank + 1) * total // world - passed
            if room == 0:
                rank += 1
                continue
            taken = min(room, stop - start)
            shares[rank].append(Piece(shard, start, start + taken))
            start, passed = start + taken, passed + taken
    return shares


@dataclasses.dataclass(frozen=True)
class Order:
    counts: Sequence[int]
    seed: int
    epoch: int
    mix: int  # the shards in a window; 0 for no shuffle at all
    attempt: int = 0  # from 1, a rank's windows and their samples are shuffled and seeded anew

    def _bits(self, count: int, *purpose: int) -> np.ndarray:
        # NumPy keeps this stream the same in every release, unlike that of `permutation`.
        return np.random.PCG64([self.seed % 2**32, self.epoch, *purpose]).random_raw(count)

    def _permutation(self, count: int, *purpose: int) -> np.ndarray:
        return self._bits(count, *purpose).argsort(kind="stable") if self.mix else np.arange(count)

    def _groups(self, share: list[Piece]) -> list[list[Piece]]:
        count = -(-len(share) // max(1, self.mix))
        return [
            share[i * len(share) // count : (i + 1) * len(share) // count] for i in range(count)
        ]

    def _draws(self, group: list[Piece]) -> np.ndarray:
        """For each place in the window, the piece that fills it."""
        draws = np.repeat(np.arange(len(group)), [piece.stop - piece.start for piece in group])
        return draws[self._permutation(len(draws), _DRAWS, *group[0])]

    def _window(self, group: list[Piece]) -> Window:
        draws = self._draws(group)
        shards, rows, seeds = (np.empty(len(draws), np.int64) for _ in range(3))
        for number, (shard, start, stop) in enumerate(group):
            places, count = draws == number, self.counts[shard]
            shards[places] = shard
            rows[places] = self._permutation(count, _SAMPLES, shard)[start:stop]
            seeds[places] = self._bits(count, _SEEDS, shard)[rows[places]] >> np.uint64(32)
        return Window(shards, rows, seeds, True)

    def _again(self, window: Window, group: list[Piece]) -> Window:
        purpose = (len(window.rows), _AGAIN, self.attempt, *group[0])
        seeds = (self._bits(*purpose) % np.uint64(2**32)).astype(np.int64)
        return window._replace(seeds=seeds).select(self._permutation(*purpose))

    def _left(self, share: list[Piece], taken: int) -> Iterator[Piece]:
        for group in self._groups(share):
            if taken <= 0:
                yield from group
            elif taken < size_of(group):
                drawn = np.bincount(self._draws(group)[:taken], minlength=len(group)).tolist()
                for piece, count in zip(group, drawn, strict=True):
                    yield piece._replace(start=piece.start + count)
            taken -= size_of(group)

    def remaining(self, stages: Stages) -> list[Piece]:
        shards = self._permutation(len(self.counts), _SHARDS).tolist()
        pieces = [Piece(shard, 0, self.counts[shard]) for shard in shards]
        for world, taken in stages:
            pieces = [it for share in _shares(pieces, world) for it in self._left(share, taken)]
        return [piece for piece in pieces if piece.start < piece.stop]

    def windows(
        self, pieces: list[Piece], rank: int, world: int, start: int, stop: int
    ) -> Iterator[Window]:
        """The samples from place `start` to `stop` in a rank's share, padded if it is shorter."""
        groups, passed, parts = self._groups(_shares(pieces, world)[rank]), 0, []
        for group in groups:
            size = size_of(group)
            if max(start, passed) < min(stop, passed + size):
                parts.append((group, slice(max(0, start - passed), stop - passed)))
            passed += size
        if self.attempt:
            parts = [parts[i] for i in self._permutation(len(parts), _AGAIN, self.attempt)]
        for group, part in parts:
            window = self._window(group).select(part)
            yield self._again(window, group) if self.attempt else window
        if max(start, passed) < stop:
            last = self._window(groups[-1] if groups else pieces[:1])  # it is in the cache still
            repeats = np.arange(max(start, passed) - passed, stop - passed)
            last = last.select(repeats % len(last.rows))
            yield last._replace(seeds=(last.seeds + repeats + 1) % 2**32, real=False)

    def last_step(
        self, pieces: list[Piece], rank: int, world: int, start: int, stop: int
    ) -> Iterator[Window]:
        """As `windows`, but dealt anew, so that in rank order all the padding comes last."""
        first_attempt = dataclasses.replace(self, attempt=0)  # on which all ranks agree
        ranks = (first_attempt.windows(pieces, it, world, start, stop) for it in range(world))
        windows = sorted(itertools.chain(*ranks), key=lambda window: not window.real)
        first, last = rank * (stop - start), (rank + 1) * (stop - start)
        for window in windows:
            if max(0, first) < min(last, len(window.rows)):
                yield window.select(slice(max(0, first), last))
            first, last = first - len(window.rows), last - len(window.rows)
