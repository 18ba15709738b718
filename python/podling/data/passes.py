"""Follows each loop over a dataset, to know how far it is and where the next one begins.

Loaders read ahead, so a pass is counted by the outermost iterator that Podling knows of.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from podling.data import device_loader
from podling.data.position import Board, Position, Reading


class Beginning(NamedTuple):
    start: Position
    attempt: int = 0
    follows_look: bool = False  # at one batch, as `next(iter(loader))` takes


class Pass:
    def __init__(self, cursor: "Cursor", beginning: Beginning, is_tracked: bool) -> None:
        self.cursor, self.is_tracked, self.follows_look = cursor, is_tracked, beginning.follows_look
        self.reading = Reading(cursor.board.place, beginning.start, beginning.attempt)
        self.length = self.batches = 0  # in all, and handed over
        self.has_ended = self.is_left = False
        self.is_aside = False  # within a tracked pass, whose position it leaves alone
        self.is_wrapped = False  # by another dataset, which may hold samples back
        self.doubt: str | None = None  # why its batches tell no position
        self.interrupted: Pass | None = None
        self.thread = threading.current_thread()
        self.counter: weakref.ref[Counted] | None = None

    @property
    def is_open(self) -> bool:
        is_held = self.counter is not None and self.counter() is not None
        return is_held and not self.has_ended and not self.is_left

    @property
    def position(self) -> Position:
        place, start, _, step = self.reading
        if self.has_ended:
            return Position(start.epoch + 1)
        return start.after(self.batches * step, place.world) if self.batches else start

    def following(self, is_tracked: bool, is_alone: bool) -> Beginning:
        """Where the next pass begins. A rank `is_alone` if its epoch may differ from others'."""
        _, start, attempt, _ = self.reading
        is_look = self.batches == 1
        if self.has_ended or self.is_tracked:
            return Beginning(self.position)
        if self.batches >= self.length:
            return Beginning(Position(start.epoch + 1))
        if is_tracked:
            return Beginning(start)
        if is_look and not self.follows_look:
            return Beginning(start, attempt, True)
        if is_alone:
            return Beginning(Position(start.epoch + 1), 0, is_look)
        # Other ranks may not have made this pass, so each keeps its share of the epoch.
        return Beginning(Position(start.epoch) if attempt else start, attempt + 1, is_look)

    def why_unknown(self) -> str | None:
        if self.thread not in (threading.current_thread(), threading.main_thread()):
            return "another thread takes the batches"
        if self.is_wrapped:
            return "another dataset wraps this one"
        if self.interrupted and self.interrupted.is_open and not self.is_open:
            return "another pass has interrupted it"
        if self.reading.attempt and not self.has_ended:
            return "it follows a pass that was left early, and no set_epoch came between"
        return None if self.has_ended else self.doubt


class Counted(device_loader.CountedBatches):
    """A pass's batches, which move the position unless an iterator around this one does."""

    def __init__(self, one: Pass) -> None:
        self._pass, self._has_failed = one, False
        self._counts = one.counter is None
        if self._counts:
            one.counter = weakref.ref(self)

    def count(self, has_ended: bool) -> None:
        if self._counts:
            self._counts = not has_ended
            self._pass.cursor.reach(self._pass, has_ended)

    def __next__(self) -> Any:
        if self._has_failed:
            self._pass.doubt = "it has gone on after an error"
        try:
            batch = next(self.batches)
        except StopIteration:
            self.count(has_ended=True)
            raise
        except Exception:
            self._has_failed = True
            raise
        self.count(has_ended=False)
        return batch


class Cursor:
    """One replica's place in a dataset."""

    def __init__(self, start: Position, board: Board | None = None) -> None:
        self.board = board or Board()
        self.opening: Pass | None = None  # which the loaders within its own are part of
        self._named: Position | None = start  # where the next pass was told to begin
        self._latest: Pass | None = None  # the last to hand over a batch
        self._ahead: weakref.WeakSet[Pass] = weakref.WeakSet()  # begun since the last move
        self._begun: Pass | None = None
        self._asides = 0
        if board is None:
            self.post(start)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.beginning().start, self.board)

    def post(self, position: Position, is_tracked: bool = False) -> None:
        self.board.post(Reading(self.board.place, position), is_tracked)

    def _current(self) -> Pass | None:
        latest = self._latest
        if latest and latest.batches == 1 and not latest.is_open and latest.interrupted:
            return latest.interrupted  # a look from within its loop
        return latest

    def _reached(self) -> Position:
        current = self._current()
        if current and (current.is_open or self._named is None):
            return current.position
        assert self._named is not None
        return self._named

    @property
    def epoch(self) -> int:
        return self._reached().epoch

    def beginning(self, is_tracked: bool = True, is_alone: bool = True) -> Beginning:
        if self._named is not None:
            return Beginning(self._named)
        current = self._current()
        assert current is not None
        return current.following(is_tracked, is_alone)

    def begin(self, is_tracked: bool, is_alone: bool) -> Pass:
        if self.opening:
            return self.opening
        current = self._current()
        if not is_tracked and current and current.is_tracked and current.is_open:
            self._asides += 1
            one = Pass(self, Beginning(Position(self.epoch), self._asides), is_tracked)
            one.is_aside = True
        else:
            one = Pass(self, self.beginning(is_tracked, is_alone), is_tracked)
        self._ahead.add(one)
        self._begun = one
        return one

    def take_over(self) -> Reading | None:
        """Of a pass that began before it was tracked, as in `track(map(function, loader))`."""
        one = self._begun
        if one is None or one.is_tracked or one.counter is None or one.counter() is None:
            return None
        if one.batches and one.thread is threading.current_thread():
            return None  # which the loop has used itself
        one.is_aside = True
        return one.reading

    @contextlib.contextmanager
    def opened(self, one: Pass) -> Iterator[None]:
        """Until the first batch of `one`, whatever begins a pass joins it."""
        self.opening = one
        try:
            yield
        finally:
            if self.opening is one:
                self.opening = None

    def is_ahead(self, one: Pass) -> bool:
        return one in self._ahead

    def reach(self, one: Pass, has_ended: bool) -> None:
        """The loop has taken one more batch of that pass, or learnt that there are no more."""
        if self.opening is one:
            self.opening = None
        one.batches += not has_ended
        one.has_ended, one.thread = has_ended, threading.current_thread()
        if one.is_aside or (has_ended and not self.is_ahead(one)):
            return
        if (other := self._latest) and other is not one:
            one.interrupted = other if other.is_open and other.batches > 1 else None
            other.interrupted = None
        self._latest = one
        if self.is_ahead(one):
            self._named = None
            if has_ended:
                self.post(one.position)

    def move(self, position: Position) -> None:
        self._named, self._latest = position, None
        self._ahead.clear()
        self.post(position)

    def set_epoch(self, epoch: int) -> None:
        current = self._current()
        if self.opening and epoch == self.opening.reading.start.epoch:
            return
        if epoch != self.epoch:
            self.move(Position(epoch))
        elif current is None or not current.is_open:
            start = self.beginning().start
            start = start if start.epoch == epoch or not current else current.reading.start
            self._named, self._latest = start, None
            self.post(start)
        elif not current.is_tracked:
            self._named = current.reading.start

    def after_last_batch(self) -> Position | None:
        """The next epoch, if the loop has had all of this one."""
        current = self._current()
        if current and self._named is None and current.batches >= current.length:
            return Position(current.reading.start.epoch + 1)
        return None

    def position(self) -> Position:
        """That of the calling thread's loop."""
        current = self._current()
        doubt = current.why_unknown() if current else None
        if self.board.has_unseen_pass and not (current and current.is_open and not doubt):
            doubt = "the workers of another dataset or loader read this one"
        if doubt:
            raise unknown_position(doubt)
        return self._reached()


def unknown_position(reason: str) -> RuntimeError:
    return RuntimeError(
        f"ShardedDataset.state_dict: cannot tell how far your loop is, because {reason}. Loop over "
        "dataset.track(loader), with the outermost loader, and save from that loop."
    )
