"""Which rank this is, and the store through which the ranks of a job talk."""

import collections
import contextlib
import functools
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from podling import _engine
from podling._engine import Mode
from podling.job import network, topology
from podling.job.messages import Messages
from podling_host.base.environment import flag, variable, whole_number
from podling_host.cluster import discovery
from podling_host.launcher.agent.network import address_towards

# One rank may download a dataset for hours while the others wait. The watchdog ends a dead job.
STORE_TIMEOUT = timedelta(days=7)
_PORT_KEY = "podling/port"

_is_standalone = False


@dataclass(frozen=True)
class Place:
    rank: int
    count: int
    local_rank: int  # on its host
    local_count: int


ALONE = Place(0, 1, 0, 1)


def _given_process() -> Place | None:
    count = whole_number("WORLD_SIZE", 1, least=1)
    if count == 1 and not variable("PODLING_STORE"):
        task = discovery.slurm_process()
        return task and Place(*task)
    rank = whole_number("RANK", 0, most=count - 1)
    local_count = whole_number("LOCAL_WORLD_SIZE", 1, least=1, most=count)
    return Place(rank, count, whole_number("LOCAL_RANK", rank % local_count), local_count)


def has_given_rank() -> bool:
    """Whether `launch`, torchrun or srun has started this as one of several processes."""
    return (_given_process() or ALONE).count > 1


def process() -> Place:
    """As its launcher numbers it. Unless it was given a rank, it is its host's only one."""
    if given := _given_process():
        return given
    if _is_standalone:
        return ALONE
    pod = discovery.pod()
    return Place(pod.index, len(pod.addresses), 0, 1)


def in_process_group() -> Place | None:
    """As torch.distributed numbers this process, if it knows of others."""
    has_others = dist.is_initialized() and dist.get_world_size() > 1
    return Place(dist.get_rank(), dist.get_world_size(), 0, 1) if has_others else None


def mode() -> Mode:
    """How the devices relate. Until the runtime has started, the environment can decide it."""
    if _engine.started() or _engine.mode() != Mode.INDEPENDENT:
        return _engine.mode()
    if flag("XLA_USE_SPMD"):
        return Mode.SPMD
    return Mode.REPLICAS if has_given_rank() else Mode.INDEPENDENT


@contextlib.contextmanager
def standalone() -> Iterator[None]:
    """A runtime that starts meanwhile makes this process a job of its own, on one chip."""
    global _is_standalone
    _is_standalone |= not _engine.started() and _engine.mode() != Mode.SPMD
    _is_standalone &= not flag("XLA_USE_SPMD")
    try:
        yield
    finally:
        _is_standalone &= _engine.started()


def is_standalone() -> bool:
    return _is_standalone


def host_name() -> str:
    return variable("PODLING_HOST_NAME") or socket.gethostname()


def own_address() -> str:
    """By which the other processes reach this one: loopback in a job of one host."""
    if process().local_count == process().count:
        return network.LOOPBACK
    return address_towards(network.store_address()[0])


def _connect(host: str, port: int) -> dist.Store:
    return dist.TCPStore(host, port, timeout=timedelta(seconds=network.timeout()))


@functools.cache
def _kept_connection(host: str, port: int, _pid: int) -> dist.Store:
    return _connect(host, port)


def _torchrun_store() -> dist.Store | None:
    """It outlives a restart, which not every agent counts, so it only tells where the job's is."""
    is_served = variable("TORCHELASTIC_USE_AGENT_STORE") == "True" and not variable("PODLING_STORE")
    return _kept_connection(*network.store_address(), os.getpid()) if is_served else None


def _serve() -> dist.Store:
    host, port = network.store_address()
    if (agent := _torchrun_store()) is None:
        return network.serve_or_share(host, port)
    listener = network.listen(host, 0)
    agent.set(_PORT_KEY, str(listener.getsockname()[1]))
    return network.serve(listener)


def _address() -> tuple[str, int]:
    """Under torchrun, the port is 0 or a closed one until rank 0 of this attempt serves."""
    (host, port), agent = network.store_address(), _torchrun_store()
    return host, port if agent is None else agent.add(_PORT_KEY, 0)


def _open() -> dist.Store:
    connection = _connect(*_address())
    connection.set_timeout(STORE_TIMEOUT)
    # `podling run` counts attempts alike on all hosts, which keeps out what is left of the last.
    is_torchrun = variable("TORCHELASTIC_USE_AGENT_STORE")
    attempt = None if is_torchrun else variable("TORCHELASTIC_RESTART_COUNT")
    return dist.PrefixStore(f"podling/{attempt or 0}", connection)


def _store_is_ready() -> bool:
    try:
        socket.create_connection(_address(), 5).close()  # TCPStore would log each try
        # A store that knows this rank is left from the previous launch, and about to close.
        return _open().add(f"joined/{process().rank}", 1) == 1
    except (OSError, dist.DistError):
        return False


class _Thread(threading.local):
    def __init__(self) -> None:
        self.stores: dict[int, dist.Store] = {}  # by process
        self.rounds: collections.Counter[str] = collections.Counter()


_thread = _Thread()


class Job:
    """The ranks that work together: replicas, or under SPMD processes."""

    # In a dry run only this rank exists, and it plays a host with that many devices.
    is_dry_run = False
    played_devices = 0

    def __init__(self) -> None:
        self._joining, self._has_joined = threading.Lock(), False
        self._served: dist.Store | None = None

    def place(self) -> Place:
        """This thread's. Ranks follow the order of the devices, so it may start the runtime."""
        if mode() == Mode.INDEPENDENT:  # hosts that neither `launch` nor SPMD joins each work alone
            return ALONE
        own = process()
        if mode() == Mode.SPMD:
            return replace(own, rank=topology.process_index()) if own.count > 1 else own
        numbers, device = topology.local_numbers(), _engine.current_device()
        local_rank = own.local_rank * len(numbers) + device
        return Place(numbers[device], topology.count(), local_rank, own.local_count * len(numbers))

    def known_place(self) -> Place:
        """Without starting the runtime, which a job on plain torch.distributed does not want."""
        if _engine.started() and mode() != Mode.INDEPENDENT:
            return self.place()
        return process() if mode() == Mode.SPMD or has_given_rank() else in_process_group() or ALONE

    def connect(self) -> dist.Store:
        """A new connection to the store. Rank 0 serves it, unless `launch` does."""
        with self._joining:
            if not self._has_joined:
                if process().rank == 0 and not variable("PODLING_STORE") and self._served is None:
                    self._served = _serve()
                network.wait_for_hosts(lambda: [] if _store_is_ready() else [0])
            self._has_joined = True
        return _open()

    def all_gather(self, message: bytes, members: Sequence[int]) -> list[bytes]:
        """Every member's message. Calls are paired by their order on each rank's thread."""
        own = self.place()
        group = ",".join(map(str, members)) if len(members) < own.count else "all"
        _thread.rounds[group] += 1
        messages = Messages(store(), f"exchange/{group}/{_thread.rounds[group]}")
        messages.put(own.rank, message)
        gathered = messages.get(members)
        messages.release(members, readers=len(members))
        return gathered

    def takes_over_save(self, url: str | os.PathLike[str], data: Any = None) -> bool:
        """Whether the caller is to write nothing. `data` is given if one file will hold it."""
        return False


_current = Job()


def current() -> Job:
    return _current


def use(job: Job) -> None:
    """Before anything has talked to another rank."""
    global _current
    _current = job


def store() -> dist.Store:
    """This thread's connection: one that waits serves nobody else."""
    if os.getpid() not in _thread.stores:
        _thread.stores[os.getpid()] = _current.connect()
    return _thread.stores[os.getpid()]
