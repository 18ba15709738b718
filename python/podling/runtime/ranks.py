"""Replicas and their numbers. Under SPMD, and in a plain process, there is one."""

import sys
from typing import IO, Any

from podling import _engine
from podling.job import job
from podling.runtime import default_seed, plugins, topology
from podling_host.base.environment import variable

host_index = topology.host_index


def is_spmd() -> bool:
    return plugins.mode() == _engine.Mode.SPMD


def replicated() -> bool:
    return plugins.mode() == _engine.Mode.REPLICAS


def use_spmd(auto: bool = False) -> None:
    """Put all devices behind xla:0. Tensors that are already there become replicated."""
    if auto:
        raise NotImplementedError(
            "use_spmd: XLA's Shardy partitioner does not search for shardings. Leave `auto` out "
            "and call mark_sharding, or wrap the model in SpmdFullyShardedDataParallel."
        )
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
    return topology.local_numbers()[_engine.current_device()] if replicated() else 0


def local_ordinal() -> int:
    if not replicated():
        return 0
    return job.process().local_rank * len(_engine.local_devices()) + _engine.current_device()


def is_master_ordinal(local: bool = True) -> bool:
    """Whether this is the first replica of its host, or with `local=False` of the job.
    Under SPMD the job's master is the process with device 0."""
    if replicated():
        return (local_ordinal() if local else global_ordinal()) == 0
    if not local and is_spmd() and (_engine.started() or job.process().count > 1):
        return topology.process_index() == 0
    return (job.process().local_rank if local else job.process().rank) == 0


def master_print(
    *args: Any, fd: IO[str] | None = None, local: bool = False, flush: bool = False
) -> None:
    if is_master_ordinal(local):
        print(*args, file=fd or sys.stdout, flush=flush)
