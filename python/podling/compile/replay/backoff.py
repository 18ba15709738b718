"""Recording costs more than a plain call, so a function that never repeats is recorded seldom."""

_TRIES = 12
_LONGEST_PAUSE = 1024


class Patience:
    def __init__(self) -> None:
        self.misses = 0
        self._next_try = 0

    def hit(self) -> None:
        self.misses = self._next_try = 0

    def miss(self) -> bool:
        """Whether to record this call. Tries come in runs, as a replay needs two that agree."""
        self.misses += 1
        if self.misses > self._next_try + _TRIES:
            self._next_try = self.misses + min(self.misses, _LONGEST_PAUSE)
        return self.misses >= self._next_try

    def has_run_out(self) -> bool:
        return self.misses == _TRIES
