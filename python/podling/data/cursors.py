"""A cursor for each replica, since a dataset may be made before `launch` and shared by all."""

import os
import sys
import threading
import traceback
import weakref
from typing import Any

from torch.utils.data import get_worker_info

from podling import _engine
from podling.data.iteration import Cursor
from podling.data.position import Position
from podling.runtime import ranks

_instances: "weakref.WeakSet[Cursors]" = weakref.WeakSet()


def callers() -> list[str | None]:
    """Their modules. Nothing else tells a dataset what reads it through a user's wrapper."""
    return [frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe(2))]


def is_within_accelerate() -> bool:
    return "accelerate.data_loader" in callers()


class Cursors:
    def __init__(self, origin: Cursor | None = None, was_within_accelerate: bool = False) -> None:
        self._origin = origin  # that of the process that pickled or forked this one
        self._was_within_accelerate = was_within_accelerate
        self._cursors: dict[tuple[int, int | None], Cursor] = {}
        self._forking = threading.local()
        self._passes_in_worker = 0
        _instances.add(self)

    def own(self) -> Cursor:
        inherited = getattr(self._forking, "cursor", self._origin)
        if get_worker_info() is not None and inherited:
            return inherited  # a worker must not ask the runtime
        pid, is_replica = os.getpid(), _engine.started() and ranks.replicated()
        key = (pid, _engine.current_device() if is_replica else None)
        if key not in self._cursors:
            forked = [it for (owner, _), it in list(self._cursors.items()) if owner != pid]
            earlier = self._cursors.get((pid, None)) or inherited or next(reversed(forked), None)
            self._cursors[key] = Cursor(earlier.start_point().start if earlier else Position())
        self._cursors[key].shared.refresh_place()
        return self._cursors[key]

    def is_split_by_accelerate(self) -> bool:
        is_spawned_by_it = self._was_within_accelerate and get_worker_info() is not None
        return is_spawned_by_it or is_within_accelerate()

    def number_in_worker(self, loaders_seed: int) -> int:
        """Of a pass that no loader has announced. A loader draws a seed when it starts workers."""
        self._passes_in_worker += 1
        return self.own().shared.number_of(hash((loaders_seed, self._passes_in_worker)))

    def __reduce__(self) -> tuple[Any, ...]:
        return Cursors, (self.own(), is_within_accelerate())


def _before_fork() -> None:
    # A DataLoader calls nothing of a wrapped dataset before it starts the workers.
    for cursors in list(_instances):
        cursors._forking.cursor = cursors.own()


os.register_at_fork(before=_before_fork)
