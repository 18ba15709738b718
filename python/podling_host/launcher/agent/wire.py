"""Messages between the launcher and an agent: a line of JSON each."""

from __future__ import annotations

import contextlib
import json
import threading
from collections.abc import Callable
from typing import IO, Any

# Login scripts and gcloud write to the same stream.
_MARK = b"\x1epodling "
# A shorter value, such as the 1 of XLA_USE_BF16=1, occurs everywhere and is no secret.
_SHORTEST_SECRET = 8


def encode(message: dict[str, Any]) -> bytes:
    return _MARK + json.dumps(message).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError):
        return dict(json.loads(line.partition(_MARK)[2]))
    return None


def sender(file: IO[bytes]) -> Callable[..., None]:
    """For any thread. With nobody left to read, messages are dropped."""
    lock = threading.Lock()

    def send(kind: str, **fields: Any) -> None:
        with lock, contextlib.suppress(OSError, ValueError):
            file.write(encode({"kind": kind, **fields}))
            file.flush()

    return send


def conceal(text: str, variables: dict[str, str]) -> str:
    """For a log: with each variable's name in place of its value."""
    parts = [(part, name) for name, value in variables.items() for part in value.splitlines()]
    for part, name in sorted(parts, key=lambda pair: -len(pair[0])):
        if len(part) >= _SHORTEST_SECRET:
            text = text.replace(part, f"${name}")
    return text
