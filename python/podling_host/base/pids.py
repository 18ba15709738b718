"""Names a process, so that whoever finds a file of its making can tell whether it has ended."""

import hashlib
import os
from pathlib import Path

PATTERN = r"[0-9a-f]{12}_[0-9]+_[0-9]+"


def _machine() -> str:
    """Equal for processes that see each other in /proc."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    view = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return hashlib.sha256(view.encode()).hexdigest()[:12]


def _start_time(pid: str) -> str | None:
    try:
        state, *fields = Path("/proc", pid, "stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None
    return None if state in (b"Z", b"X") else fields[18].decode()


def own() -> str:
    # With the start time, because a pid is used again.
    return f"{_machine()}_{os.readlink('/proc/self')}_{_start_time('self')}"


def is_running(name: str) -> bool | None:
    """None for a process of another machine, container or user."""
    machine, pid, start_time = name.split("_")
    return _start_time(pid) == start_time if machine == _machine() else None
