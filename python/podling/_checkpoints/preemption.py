"""After SIGTERM to any rank, all agree on a step that none of them has passed."""

import logging
import threading
import warnings
from datetime import timedelta

from podling import _termination
from podling._checkpoints.party import Party

_log = logging.getLogger("podling.checkpoints")

_POLL_SECONDS = 0.2
_AGREEING = timedelta(minutes=1)


class Preemption:
    """The ranks talk on threads of their own, so an ordinary step only takes a lock."""

    def __init__(self, ranks: Party) -> None:
        self._ranks = ranks
        self._lock = threading.Lock()
        self._reached = -1
        self._agreed: int | None = None
        self._stopped = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="podling-sigterm", daemon=True)
        if not _termination.defer(id(self)):
            warnings.warn(
                "CheckpointManager: only the main thread can catch SIGTERM, so it will cause no "
                "checkpoint. Train on that thread, or pass chkpt_on_preemption=False.",
                stacklevel=4,
            )
        if len(ranks.members) > 1:
            self._watcher.start()

    def is_due(self, step: int) -> bool:
        if _termination.received() and self._agreed is None:
            if len(self._ranks.members) == 1:
                self._agreed = 0
            else:
                self._watcher.join()
            if self._agreed is None:
                _log.error("SIGTERM: the other ranks do not answer, so no checkpoint is saved.")
                _termination.leave()
        with self._lock:
            self._reached = step
            return self._agreed is not None and step >= self._agreed

    def rewind(self) -> None:
        """After a restore, steps start again from a lower number."""
        with self._lock:
            self._reached = -1

    def _watch(self) -> None:
        try:
            store = self._ranks.connect()
            # Polled, because a thread that still waits in the store at exit aborts the process.
            while not (_termination.received() or store.check(["sigterm"])):
                if self._stopped.wait(_POLL_SECONDS):
                    return
            store.set("sigterm", "")
            with self._lock:  # this rank passes no further step until all have told theirs
                self._agreed = self._ranks.meet(
                    "step", lambda: self._reached, lambda steps: max(steps) + 1, _AGREEING
                )
        except (RuntimeError, OSError) as error:
            _log.info("SIGTERM can no longer be agreed on, as other ranks have left: %s", error)

    def close(self) -> None:
        _termination.stop_deferring(id(self))
        self._stopped.set()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join(1)
