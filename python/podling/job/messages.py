"""What ranks leave for each other in a store, of any size."""

import contextlib
import time
from collections.abc import Sequence
from datetime import timedelta

import torch.distributed as dist

from podling.job import signing

_CHUNK = 4 << 20  # the store refuses values of 8 MiB
_POLL_SECONDS = 0.02


class Messages:
    """At most one from each rank, under one name. They are signed."""

    def __init__(self, store: dist.Store, name: str) -> None:
        self._name, self._store = name, dist.PrefixStore(name, store)

    def put(self, rank: int, message: bytes) -> None:
        message = signing.sign(f"{self._name}/{rank}", message)
        starts = range(0, len(message), _CHUNK)
        for index, start in enumerate(starts):
            self._store.set(f"{rank}/{index}", message[start : start + _CHUNK])  # type: ignore[arg-type]
        self._store.set(str(rank), str(len(starts)))

    def _chunks(self, ranks: Sequence[int]) -> list[list[str]]:
        counts = self._store.multi_get(list(map(str, ranks))) if ranks else []
        return [[f"{r}/{i}" for i in range(int(n))] for r, n in zip(ranks, counts, strict=True)]

    def get(self, ranks: Sequence[int]) -> list[bytes]:
        """It waits for them."""
        return [
            signing.verify(f"{self._name}/{rank}", b"".join(self._store.multi_get(keys)))
            for rank, keys in zip(ranks, self._chunks(ranks), strict=True)
        ]

    def absent(self, ranks: Sequence[int], timeout: timedelta) -> list[int]:
        """Those whose messages have not come in time."""
        with contextlib.suppress(dist.DistStoreError):
            self._store.wait(list(map(str, ranks)), timeout)
            return []
        return [rank for rank in ranks if not self._store.check([str(rank)])]

    def poll(self, ranks: Sequence[int], seconds: float) -> dict[int, bytes]:
        """Those that come in time. Waiting in the store would log the timeout, and abort a process
        that ends meanwhile."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._store.check(list(map(str, ranks))):
            time.sleep(_POLL_SECONDS)
        arrived = [rank for rank in ranks if self._store.check([str(rank)])]
        return dict(zip(arrived, self.get(arrived), strict=True))

    def delete(self, ranks: Sequence[int]) -> None:
        for rank, keys in zip(ranks, self._chunks(ranks), strict=True):
            for key in (*keys, str(rank)):
                self._store.delete_key(key)

    def release(self, ranks: Sequence[int], readers: int) -> bool:
        """Each reader calls it. The last deletes the messages, and gets True."""
        if is_last := self._store.add("read", 1) == readers:
            self.delete(ranks)
            self._store.delete_key("read")
        return is_last


def await_readers(store: dist.Store, count: int, seconds: float) -> None:
    """Say that this rank has read why the job ends, and give the others time to: the store ends
    with the first host."""
    deadline = time.monotonic() + seconds
    with contextlib.suppress(dist.DistError):
        store.add("read", 1)
        while time.monotonic() < deadline and store.add("read", 0) < count:
            time.sleep(_POLL_SECONDS)
