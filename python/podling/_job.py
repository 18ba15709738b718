"""This process's place in a job of several, and the store through which they talk."""

import os
import threading
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from podling._environment import variable, whole_number

# One rank may download a dataset for hours while the others wait. Launchers end a job that fails.
PATIENCE = timedelta(days=7)
_CONNECTING = timedelta(minutes=15)
_DEFAULT_PORT = "12355"

_local = threading.local()
_hosted: list[dist.Store] = []


@dataclass(frozen=True)
class Process:
    rank: int
    count: int
    local_rank: int
    local_count: int


def process() -> Process:
    """As `launch` or torchrun has described it."""
    count = whole_number("WORLD_SIZE", 1, least=1)
    if count == 1:
        return Process(0, 1, 0, 1)
    rank = whole_number("RANK", 0, most=count - 1)
    local_count = whole_number("LOCAL_WORLD_SIZE", 1, least=1, most=count)
    return Process(rank, count, whole_number("LOCAL_RANK", rank % local_count), local_count)


def store_address() -> tuple[str, int]:
    if own := variable("PODLING_STORE"):
        host, _, port = own.rpartition(":")
        return host, int(port)
    host = variable("MASTER_ADDR") or "localhost"
    return host, int(variable("MASTER_PORT") or _DEFAULT_PORT)


def connect() -> dist.Store:
    """A new connection to the job's store. Rank 0 serves it if no launcher does."""
    host, port = store_address()
    served = variable("PODLING_STORE") or (variable("TORCHELASTIC_USE_AGENT_STORE") == "True")
    if not served and process().rank == 0 and not _hosted:
        _hosted.append(dist.TCPStore(host, port, None, True, _CONNECTING, False, True))
    connection = dist.TCPStore(host, port, timeout=_CONNECTING)
    connection.set_timeout(PATIENCE)
    # torchrun keeps its store when it restarts a job.
    attempt = variable("TORCHELASTIC_RESTART_COUNT") or "0"
    return dist.PrefixStore(f"podling/{attempt}", connection)


def store() -> dist.Store:
    """This thread's connection: one that waits serves nobody else."""
    if getattr(_local, "pid", None) != os.getpid():
        _local.store, _local.pid = connect(), os.getpid()
    return _local.store
