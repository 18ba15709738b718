"""Follows each loop over a dataset, to know how far it is and where the next one begins.

Loaders read ahead, so a pass is counted by the outermost iterator that Podling knows of.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from podling.data.position import IterationSpec, Position, SharedState


class StartPoint(NamedTuple):
    start: Position
    attempt: int = 0
    follows_peek: bool = False  # at one batch, as `next(iter(loader))` takes


class Iteration:
    def __init__(self, cursor: "Cursor", start_point: StartPoint, is_tracked: bool) -> None:
        self.cursor, self.is_tracked = cursor, is_tracked
        self.follows_peek = start_point.follows_peek
        self.spec = IterationSpec(cursor.shared.place, start_point.start, start_point.attempt)
        self.length = self.batches = 0  # in all, and handed over
        self.has_ended = self.is_left = False
        self.is_detached = False  # within a tracked pass, whose position it leaves alone
        self.is_wrapped = False  # by another dataset, which may hold samples back
        self.why_inexact: str | None = None  # why its batches tell no position
        self.interrupted: Iteration | None = None
        self.thread = threading.current_thread()
        self.counter: weakref.ref[CountingIterator] | None = None

    @property
    def is_open(self) -> bool:
        is_held = self.counter is not None and self.counter() is not None
        return is_held and not self.has_ended and not self.is_left

    @property
    def position(self) -> Position:
        place, start, _, step = self.spec
        if self.has_ended:
            return Position(start.epoch + 1)
        return start.after(self.batches * step, place.world) if self.batches else start

    def next_start(self, is_tracked: bool, is_independent: bool) -> StartPoint:
        """Where the next pass begins. `is_independent`: this rank's epoch may be its own."""
        _, start, attempt, _ = self.spec
        is_peek = self.batches == 1
        if self.has_ended or self.is_tracked:
            return StartPoint(self.position)
        if self.batches >= self.length:
            return StartPoint(Position(start.epoch + 1))
        if is_tracked:
            return StartPoint(start)
        if is_peek and not self.follows_peek:
            return StartPoint(start, attempt, True)
        if is_independent:
            return StartPoint(Position(start.epoch + 1), 0, is_peek)
        # Other ranks may not have made this pass, so each keeps its share of the epoch.
        return StartPoint(Position(start.epoch) if attempt else start, attempt + 1, is_peek)

    def why_unknown(self) -> str | None:
        if self.thread not in (threading.current_thread(), threading.main_thread()):
            return "another thread takes the batches"
        if self.is_wrapped:
            return "another dataset wraps this one"
        if self.interrupted and self.interrupted.is_open and not self.is_open:
            return "another pass has interrupted it"
        if self.spec.attempt and not self.has_ended:
            return "it follows a pass that was left early, and no set_epoch came between"
        return None if self.has_ended else self.why_inexact


class CountingIterator(Iterator[Any]):
    """A pass's batches, which move the position unless an iterator around this one does.
    Whoever reads its `batches` ahead must `count` them."""

    batches: Iterator[Any]
    needs_loops_thread = False  # as it borrows the global random generators

    def __init__(self, it: Iteration) -> None:
        self._iteration, self._has_failed = it, False
        self._counts = it.counter is None
        if self._counts:
            it.counter = weakref.ref(self)

    def count(self, has_ended: bool) -> None:
        """The loop has taken another batch, or learnt that there are no more."""
        if self._counts:
            self._counts = not has_ended
            self._iteration.cursor.advance(self._iteration, has_ended)

    def __next__(self) -> Any:
        if self._has_failed:
            self._iteration.why_inexact = "it has gone on after an error"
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

    def __init__(self, start: Position, shared: SharedState | None = None) -> None:
        self.shared = shared or SharedState()
        self.opening: Iteration | None = None  # which the loaders within its own are part of
        self._named: Position | None = start  # where the next pass was told to begin
        self._latest: Iteration | None = None  # the last to hand over a batch
        self._ahead: weakref.WeakSet[Iteration] = weakref.WeakSet()  # begun since the last move
        self._begun: Iteration | None = None
        self._detached = 0
        if shared is None:
            self.publish(start)

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursor, (self.start_point().start, self.shared)

    def publish(self, position: Position, is_tracked: bool = False) -> None:
        self.shared.publish(IterationSpec(self.shared.place, position), is_tracked)

    def _current(self) -> Iteration | None:
        latest = self._latest
        if latest and latest.batches == 1 and not latest.is_open and latest.interrupted:
            return latest.interrupted  # a peek from within its loop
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

    def start_point(self, is_tracked: bool = True, is_independent: bool = True) -> StartPoint:
        if self._named is not None:
            return StartPoint(self._named)
        current = self._current()
        assert current is not None
        return current.next_start(is_tracked, is_independent)

    def begin(self, is_tracked: bool, is_independent: bool) -> Iteration:
        if self.opening:
            return self.opening
        current = self._current()
        if not is_tracked and current and current.is_tracked and current.is_open:
            self._detached += 1
            it = Iteration(self, StartPoint(Position(self.epoch), self._detached), is_tracked)
            it.is_detached = True
        else:
            it = Iteration(self, self.start_point(is_tracked, is_independent), is_tracked)
        self._ahead.add(it)
        self._begun = it
        return it

    def take_over(self) -> IterationSpec | None:
        """Of a pass that began before it was tracked, as in `track(map(function, loader))`."""
        it = self._begun
        if it is None or it.is_tracked or it.counter is None or it.counter() is None:
            return None
        if it.batches and it.thread is threading.current_thread():
            return None  # which the loop has used itself
        it.is_detached = True
        return it.spec

    @contextlib.contextmanager
    def opened(self, it: Iteration) -> Iterator[None]:
        """Until the first batch of `it`, whatever begins a pass joins it."""
        self.opening = it
        try:
            yield
        finally:
            if self.opening is it:
                self.opening = None

    def is_ahead(self, it: Iteration) -> bool:
        return it in self._ahead

    def advance(self, it: Iteration, has_ended: bool) -> None:
        """The loop has taken one more batch of that pass, or learnt that there are no more."""
        if self.opening is it:
            self.opening = None
        it.batches += not has_ended
        it.has_ended, it.thread = has_ended, threading.current_thread()
        if it.is_detached or (has_ended and not self.is_ahead(it)):
            return
        if (other := self._latest) and other is not it:
            it.interrupted = other if other.is_open and other.batches > 1 else None
            other.interrupted = None
        self._latest = it
        if self.is_ahead(it):
            self._named = None
            if has_ended:
                self.publish(it.position)

    def move(self, position: Position) -> None:
        self._named, self._latest = position, None
        self._ahead.clear()
        self.publish(position)

    def set_epoch(self, epoch: int) -> None:
        current = self._current()
        if self.opening and epoch == self.opening.spec.start.epoch:
            return
        if epoch != self.epoch:
            self.move(Position(epoch))
        elif current is None or not current.is_open:
            start = self.start_point().start
            start = start if start.epoch == epoch or not current else current.spec.start
            self._named, self._latest = start, None
            self.publish(start)
        elif not current.is_tracked:
            self._named = current.spec.start

    def after_last_batch(self) -> Position | None:
        """The next epoch, if the loop has had all of this one."""
        current = self._current()
        if current and self._named is None and current.batches >= current.length:
            return Position(current.spec.start.epoch + 1)
        return None

    def position(self) -> Position:
        """That of the calling thread's loop."""
        current = self._current()
        reason = current.why_unknown() if current else None
        if self.shared.has_unseen_pass and not (current and current.is_open and not reason):
            reason = "the workers of another dataset or loader read this one"
        if reason:
            raise unknown_position(reason)
        return self._reached()


def unknown_position(reason: str) -> RuntimeError:
    return RuntimeError(
        f"ShardedDataset.state_dict: cannot tell how far your loop is, because {reason}. Loop over "
        "dataset.track(loader), with the outermost loader, and save from that loop."
    )
