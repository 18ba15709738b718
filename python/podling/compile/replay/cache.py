"""The recordings of one function, for `podling.capture` and for the graphs of `torch.compile`."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

Recording = TypeVar("Recording")

_MOST_RECORDINGS = 16
_TRIES = 12
_LONGEST_PAUSE = 1024


class Backoff:
    """Recording costs more than a plain call, so a function that never repeats is recorded less."""

    def __init__(self) -> None:
        self._misses = self._next_try = 0

    def hit(self) -> None:
        self._misses = self._next_try = 0

    def miss(self) -> bool:
        """Whether to record this call. Tries come in runs, as a replay needs two that agree."""
        self._misses += 1
        if self._misses > self._next_try + _TRIES:
            self._next_try = self._misses + min(self._misses, _LONGEST_PAUSE)
        return self._misses >= self._next_try

    def is_exhausted(self) -> bool:
        return self._misses == _TRIES


class ReplayCache(Generic[Recording]):
    def __init__(self) -> None:
        self.recordings: list[Recording] = []  # the last used comes first
        self.backoff = Backoff()

    def replay(self, attempt: Callable[[Recording], Any]) -> tuple[Recording, Any] | None:
        """The first recording for which `attempt` gives results, and those."""
        for recording in self.recordings:
            if (results := attempt(recording)) is not None:
                self.backoff.hit()
                self.add(recording)
                return recording, results
        return None

    def add(self, recording: Recording) -> None:
        others = [other for other in self.recordings if other is not recording]
        self.recordings = [recording, *others[: _MOST_RECORDINGS - 1]]
