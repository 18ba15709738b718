"""Lets each process of an SPMD job tell the others what it has measured. Unlike a rendezvous,
this may be called by only some of them."""

import hashlib
import json
import time
import zlib
from typing import Any

from podling.job import job

PATIENCE_SECONDS = 10.0

_waited_for: set[str] = set()


def pool(subject: str, own: Any) -> list[Any]:
    """The readings of `subject` that have arrived in time, this process's among them."""
    process = job.process()
    if process.count == 1:
        return [own]
    # Named by subject and not by count, so that a call that the others skip disturbs no later one.
    prefix = f"readings/{hashlib.sha256(subject.encode()).hexdigest()}"
    store, keys = job.store(), [f"{prefix}/{rank}" for rank in range(process.count)]
    store.set(keys[process.rank], zlib.compress(json.dumps(own).encode()))  # type: ignore[arg-type]
    deadline = time.monotonic() + PATIENCE_SECONDS * (prefix not in _waited_for)
    _waited_for.add(prefix)
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.02)
    arrived = [key for key in keys if store.check([key])]
    return [json.loads(zlib.decompress(value)) for value in store.multi_get(arrived)]
