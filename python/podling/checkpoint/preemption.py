"""After SIGTERM to any rank, all save at a step that none has passed, or else at the last one."""

import contextlib
import itertools
import logging
import threading
import warnings
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

from podling import _engine
from podling.checkpoint.coordinator import Coordinator
from podling.checkpoint.snapshot import Snapshot
from podling.job import termination
from podling.runtime.ranks import replicated

_log = logging.getLogger("podling.checkpoints")

_POLL_SECONDS = 0.2
_SECONDS_FOR_A_STEP = 2.0  # out of the 10 to 30 that a preempted machine has left
_AGREEING = timedelta(minutes=1)
_DONE = "the loop saves for itself, or has ended"


_ticks = itertools.count()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.unsaved: dict[int, int] = {}  # the tick of each manager's latest step


_thread = _Thread()


class Preemption:
    """The ranks talk on threads of their own, so an ordinary step only takes a lock."""

    def __init__(self, coordinator: Coordinator, save: Callable[[Snapshot], None]) -> None:
        self._coordinator, self._save = coordinator, save
        self._device = _engine.current_device() if replicated() else None
        self._lock = threading.Lock()
        self._reached = -1
        self._agreed: int | None = None
        self._snapshot: Snapshot | None = None
        self._has_saved = False
        self._name, self._unsaved = next(_ticks), _thread.unsaved
        self._previous_tick = self._tick = -1
        self._done, self._settled = threading.Event(), threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="podling-sigterm", daemon=True)
        if not termination.defer(id(self)):
            warnings.warn(
                "CheckpointManager: only the main thread can catch SIGTERM, so it will cause no "
                "checkpoint. Train on that thread, or pass chkpt_on_preemption=False.",
                stacklevel=4,
            )
        self._watcher.start()

    def is_due(self, step: int) -> bool:
        if termination.received():
            self._settled.wait()
            if self._agreed is None:
                _log.error("SIGTERM: the other ranks do not answer, so no checkpoint is saved.")
                termination.leave()
        with self._lock:
            if step != self._reached:
                self._reached, self._snapshot = step, None
                self._previous_tick, self._tick = self._tick, next(_ticks)
            if self._has_saved:
                self.finish()
                return False
            self._unsaved[self._name] = self._tick
            if self._agreed is None or step < self._agreed:
                return False
            self._done.set()
        self._watcher.join()
        return True

    def finish(self, leave: Callable[[], None] = termination.leave) -> None:
        """Once this manager has saved. Another that the loop is calling too gets its turn first."""
        self._has_saved = True
        self._unsaved.pop(self._name, None)
        if not any(tick > self._previous_tick for tick in list(self._unsaved.values())):
            leave()

    def remember(self, step: int, state: Mapping[Any, Any]) -> None:
        """In case the loop makes no further call in time."""
        self._snapshot = None
        with contextlib.suppress(Exception):  # a step that saves would raise it
            self._snapshot = Snapshot(step, state)

    def forget(self) -> None:
        with self._lock:
            self._snapshot = None

    def rewind(self) -> None:
        """For a restore, after which steps start again from a lower number."""
        with self._lock:
            self._reached, self._snapshot = -1, None

    def _watch(self) -> None:
        try:
            if self._await_signal():
                with self._lock:  # this rank passes no further step until all have told theirs
                    self._agreed = self._coordinator.gather(
                        "step", lambda: self._reached, _next_step, _AGREEING
                    )
                self._settled.set()
                self._save_if_the_loop_does_not()
        except (RuntimeError, OSError) as error:
            _log.info("SIGTERM can no longer be agreed on, as other ranks have left: %s", error)
        finally:
            self._settled.set()

    def _await_signal(self) -> bool:
        store = self._coordinator.connect() if len(self._coordinator.members) > 1 else None
        # Polled, because a thread that still waits in the store at exit aborts the process.
        while not (termination.received() or (store and store.check(["sigterm"]))):
            if self._done.wait(_POLL_SECONDS):
                return False
        if store:
            store.set("sigterm", "")
        return True

    def _offer(self) -> int | str | None:
        """The step that this rank could save now."""
        if self._done.is_set():
            return _DONE
        if snapshot := self._snapshot:
            with contextlib.suppress(Exception):  # such as of a dict that the loop is changing
                snapshot.require_unchanged()
                return snapshot.step
        return None

    def _save_if_the_loop_does_not(self) -> None:
        if self._device is not None:
            _engine.exchange_device(self._device)
        for turn in itertools.count():
            self._done.wait(_SECONDS_FOR_A_STEP)
            with self._lock:
                snapshot = self._snapshot
                offers = self._coordinator.gather(f"idle/{turn}", self._offer, set, _AGREEING)
                if _DONE in offers:
                    return
                if snapshot and offers == {snapshot.step}:
                    with contextlib.suppress(Exception):  # it is logged, and the loop may yet come
                        self._save(snapshot)
                        return None if self._done.is_set() else self.finish(termination.interrupt)
                    self._snapshot = None
            if turn == 0 and self._coordinator.is_leader:
                _log.warning(
                    "SIGTERM: the state of step %d is no longer at hand, so the checkpoint waits "
                    "for the next call of save or save_async.",
                    self._reached,
                )

    def close(self) -> None:
        self.stop_watching()
        termination.stop_deferring(id(self))

    def stop_watching(self) -> None:
        self._done.set()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(None if self._settled.is_set() else 1)
        self._snapshot = None


def _next_step(reached: list[int]) -> int:
    return max(reached) + 1 if len(reached) > 1 else 0
