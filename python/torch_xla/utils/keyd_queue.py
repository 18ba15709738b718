"""Bounded queues between threads. Once one is closed and empty, `get` gives None."""

import collections
import threading
from typing import Any


class QueueBase:
    def __init__(self, maxsize: int = 1024) -> None:
        self._limit, self._changed = maxsize, threading.Condition()
        self._items: collections.OrderedDict[Any, Any] = collections.OrderedDict()
        self._wanted: list[Any] = []
        self._has_writers = self._has_readers = True

    def max_size(self) -> int:
        return self._limit

    def close_write(self) -> None:
        with self._changed:
            self._has_writers = False
            self._changed.notify_all()

    def close(self) -> None:
        """From now on `put` also drops its item."""
        self._has_readers = False
        self.close_write()

    def _put(self, key: Any, item: Any) -> None:
        with self._changed:
            # What a reader waits for must get in, or a full queue would never drain.
            self._changed.wait_for(
                lambda: (
                    len(self._items) < self._limit or key in self._wanted or not self._has_readers
                )
            )
            if self._has_readers:
                self._items[key] = item
                self._changed.notify_all()


class KeydQueue(QueueBase):
    def put(self, key: Any, item: Any) -> None:
        self._put(key, item)

    def get(self, key: Any) -> Any:
        with self._changed:
            self._wanted.append(key)
            self._changed.notify_all()
            self._changed.wait_for(lambda: key in self._items or not self._has_writers)
            self._wanted.remove(key)
            self._changed.notify_all()
            return self._items.pop(key, None)


class Queue(QueueBase):
    def put(self, item: Any) -> None:
        self._put(object(), item)

    def get(self) -> Any:
        with self._changed:
            self._changed.wait_for(lambda: self._items or not self._has_writers)
            self._changed.notify_all()
            return self._items.popitem(last=False)[1] if self._items else None
