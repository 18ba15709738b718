"""The numbers of replicas and hosts. Under SPMD, and in a plain process, there is one replica."""

import functools
import sys
from typing import IO, Any

from podling import _engine
from podling.job import job, topology
from podling.runtime import default_seed
from podling_host.base.environment import variable


def is_spmd() -> bool:
    return job.mode() == _engine.Mode.SPMD


def replicated() -> bool:
    return job.mode() == _engine.Mode.REPLICAS


def use_spmd() -> None:
    """Put all devices behind xla:0. Tensors that are already there become replicated."""
    if replicated() and variable("PODLING_STORE"):
        raise RuntimeError(
            "use_spmd: this process is one of several replicas, but SPMD drives all of a host's "
            "devices from one process. Call the function directly, without launch() or spawn()."
        )
    _engine.set_mode(_engine.Mode.SPMD)
    if _engine.started():
        _engine.set_device(0)
        default_seed.seed_spmd_host()


def world_size() -> int:
    return topology.count() if replicated() else 1


def global_ordinal() -> int:
    return job.current().place().rank if replicated() else 0


def local_ordinal() -> int:
    return job.current().place().local_rank if replicated() else 0


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first replica of its host, or with `local=False` of the job.
    Under SPMD the job's master is the process with device 0."""
    by_devices = replicated() or (is_spmd() and not local)
    own = job.current().place() if by_devices else job.process()
    return (own.local_rank if local else own.rank) == 0


def master_print(
    *args: Any, fd: IO[str] | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)


def host_index() -> int:
    process = job.process()
    return process.rank // process.local_count


@functools.cache
def announce_host() -> None:
    """Let the other processes know which host this one is on. It waits for none of them."""
    if job.process().count > 1:
        job.store().set(f"topology/{topology.process_index()}", str(host_index()))


def hosts() -> list[int]:
    """The host of each device. Those of processes that have not announced theirs are guessed."""
    process, groups = job.process(), topology.numbers_by_process()
    keys, known = [f"topology/{i}" for i in range(len(groups))], {}
    if process.local_count < process.count == len(groups):
        announce_host()
        known = {key: int(job.store().get(key)) for key in keys if job.store().check([key])}
    free = [rank // process.local_count for rank in range(len(groups))]
    for host in known.values():
        free.remove(host)
    found = [0] * topology.count()
    for key, numbers in zip(keys, groups, strict=True):
        host = known[key] if key in known else free.pop(0)
        for number in numbers:
            found[number] = host
    return found
