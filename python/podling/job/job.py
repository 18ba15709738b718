"""This process's place in a job of several, and the store through which they talk."""

import contextlib
import ipaddress
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from podling import _engine
from podling_host.base import supervisor
from podling_host.base.environment import flag, variable, whole_number
from podling_host.cluster import discovery

# One rank may download a dataset for hours while the others wait. The watchdog ends a dead job.
PATIENCE = timedelta(days=7)
_LOOPBACK = "127.0.0.1"

_local = threading.local()
_first_connection = threading.Lock()
_hosted: list[dist.Store] = []
_has_joined = False
_stands_alone = False


def timeout() -> int:
    """The seconds of silence after which a process counts as frozen or cut off."""
    return whole_number("PODLING_TIMEOUT", 60, least=1)


def stall_timeout() -> int:
    """The seconds for which a process that is alive may keep the others waiting."""
    return whole_number("PODLING_STALL_TIMEOUT", 1800, least=1)


@dataclass(frozen=True)
class Process:
    rank: int
    count: int
    local_rank: int
    local_count: int


def _given_process() -> Process | None:
    count = whole_number("WORLD_SIZE", 1, least=1)
    if count == 1 and not variable("PODLING_STORE"):
        task = discovery.slurm_process()
        return task and Process(*task)
    rank = whole_number("RANK", 0, most=count - 1)
    local_count = whole_number("LOCAL_WORLD_SIZE", 1, least=1, most=count)
    return Process(rank, count, whole_number("LOCAL_RANK", rank % local_count), local_count)


def has_given_rank() -> bool:
    """Whether `launch`, torchrun or srun has started this as one of several processes."""
    given = _given_process()
    return given is not None and given.count > 1


def process() -> Process:
    """Unless it was given a rank, it is its host's only one."""
    if given := _given_process():
        return given
    if _stands_alone:
        return Process(0, 1, 0, 1)
    pod = discovery.pod()
    return Process(pod.index, len(pod.addresses), 0, 1)


@contextlib.contextmanager
def standing_alone() -> Iterator[None]:
    """A runtime that starts meanwhile makes this process a job of its own, on one chip."""
    global _stands_alone
    _stands_alone |= not _engine.started() and _engine.mode() != _engine.Mode.SPMD
    _stands_alone &= not flag("XLA_USE_SPMD")
    try:
        yield
    finally:
        _stands_alone &= _engine.started()


def stands_alone() -> bool:
    return _stands_alone


def store_address() -> tuple[str, int]:
    if own := variable("PODLING_STORE"):
        host, _, port = own.rpartition(":")
        return host, int(port)
    pod = discovery.pod()
    if variable("WORLD_SIZE") and (master := variable("MASTER_ADDR")):
        return master, whole_number("MASTER_PORT", pod.port, most=65535)
    return pod.addresses[0], pod.port


def own_address() -> str:
    """By which the other processes reach this one: loopback in a job of one host."""
    if process().local_count == process().count:
        return _LOOPBACK
    # The first host's own name may stand for loopback there, so it asks the way to another.
    pod, (host, port) = discovery.pod(), store_address()
    other = pod.addresses[-1] if pod.index == 0 and len(pod.addresses) > 1 else host
    family, *_, address = socket.getaddrinfo(other, port, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)
        return str(probe.getsockname()[0])


def listen(host: str, port: int) -> socket.socket:
    """On that address only, unless it is a name or one that this machine does not own."""
    try:
        with contextlib.suppress(ValueError, OSError):
            address = ipaddress.ip_address(_LOOPBACK if host == "localhost" else host)
            family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
            return socket.create_server((str(address), port), family=family, backlog=1024)
        if host == "localhost" or host.startswith("127."):
            return socket.create_server((_LOOPBACK, port), backlog=1024)
        return socket.create_server(("", port), backlog=1024)
    except OSError as error:
        raise RuntimeError(
            f"cannot serve the job's store on port {port}: {error.strerror}. If an earlier job "
            "still runs, stop it; else choose another port with PODLING_PORT, on every host."
        ) from None


def serve(listener: socket.socket) -> dist.Store:
    """The job's store. Left to itself, it would listen on every interface."""
    host, port = listener.getsockname()[:2]
    reachable = _LOOPBACK if host == "0.0.0.0" else host
    return dist.TCPStore(
        reachable, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def wait_for_hosts(missing: Callable[[], list[int]]) -> None:
    """Return once `missing` gives no host's number. It says so if that takes long."""
    start, told, has_warned = time.monotonic(), None, False
    while hosts := missing():
        waited = time.monotonic() - start
        if waited > 1 and hosts != told:
            supervisor.tell(waits_for=(told := hosts))
        addresses = discovery.pod().addresses
        names = ", ".join(f"{i} ({addresses[i]})" if i < len(addresses) else str(i) for i in hosts)
        where = "{}:{}".format(*store_address())
        if waited > stall_timeout():
            raise RuntimeError(
                f"host {names} has not joined the job at {where} within {stall_timeout()} s "
                "(PODLING_STALL_TIMEOUT). Start the same command on every host, and let them "
                "reach that port."
            )
        if waited > timeout() and not has_warned:
            has_warned = True
            print(f"podling: still waiting for host {names} to join at {where}", file=sys.stderr)
        time.sleep(0.1)
    if told:
        supervisor.tell(waits_for=[])


def _open() -> dist.Store:
    connection = dist.TCPStore(*store_address(), timeout=timedelta(seconds=timeout()))
    connection.set_timeout(PATIENCE)
    # torchrun keeps its store when it restarts a job.
    attempt = variable("TORCHELASTIC_RESTART_COUNT") or "0"
    return dist.PrefixStore(f"podling/{attempt}", connection)


def _store_is_ready() -> bool:
    try:
        socket.create_connection(store_address(), 5).close()  # TCPStore would log each try
        # A store that knows this rank is left from the previous launch, and about to close.
        return _open().add(f"joined/{process().rank}", 1) == 1
    except (OSError, dist.DistError):
        return False


def connect() -> dist.Store:
    """A new connection to the job's store. Rank 0 serves it if no launcher does."""
    global _has_joined
    with _first_connection:
        if not _has_joined and variable("TORCHELASTIC_USE_AGENT_STORE") != "True":
            if process().rank == 0 and not variable("PODLING_STORE") and not _hosted:
                _hosted.append(serve(listen(*store_address())))
            wait_for_hosts(lambda: [] if _store_is_ready() else [0])
        _has_joined = True
    return _open()


def store() -> dist.Store:
    """This thread's connection: one that waits serves nobody else."""
    if getattr(_local, "pid", None) != os.getpid():
        _local.store, _local.pid = connect(), os.getpid()
    return _local.store
