"""Anyone who reaches the job's store can write to it, so ranks sign their values with a key."""

import hmac
import secrets

from podling_host.base.environment import variable

_TAG_BYTES = 32


class ForgedError(RuntimeError):
    pass


def has_key() -> bool:
    """Without one, a signature shows only that the sender has none either."""
    return variable("PODLING_JOB_KEY") is not None


def key_for_children() -> dict[str, str]:
    return {"PODLING_JOB_KEY": variable("PODLING_JOB_KEY") or secrets.token_hex(32)}


def tag(name: str, value: bytes = b"") -> bytes:
    key = (variable("PODLING_JOB_KEY") or "").encode(errors="surrogateescape")
    # The name gives a key of its own, so that a value cannot be moved to another.
    return hmac.digest(hmac.digest(key, name.encode(), "sha256"), value, "sha256")


def sign(name: str, value: bytes) -> bytes:
    return tag(name, value) + value


def verify(name: str, signed: bytes) -> bytes:
    value = signed[_TAG_BYTES:]
    if not hmac.compare_digest(signed[:_TAG_BYTES], tag(name, value)):
        raise ForgedError(
            f"the value {name} in the job's store is not signed with this rank's key. Give all "
            "hosts one PODLING_JOB_KEY, or none. If they have, another program has written to the "
            "store: choose another PODLING_PORT, and keep it behind a firewall."
        )
    return value
