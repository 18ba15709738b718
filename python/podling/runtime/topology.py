"""Every device of the job: its number, its place among the chips, and whose it is.

A device's number is its place in the order of PJRT's ids, and a program's replicas and partitions
have that order. libtpu gives out ids by coordinates, so they need not follow the hosts' numbers.
"""

import functools
from typing import Any

from podling import _engine
from podling.job import job
from podling.runtime import tpu_info
from podling_host.cluster import tpu_types


@functools.cache
def _numbers() -> dict[int, int]:
    return {info.id: number for number, info in enumerate(_engine.global_devices())}


def count() -> int:
    return len(_numbers())


def number_of(device_id: int) -> int:
    return _numbers()[device_id]


def local_numbers() -> list[int]:
    """Of this process's devices, in the order of their indices."""
    return [number_of(info.id) for info in _engine.local_devices()]


def name_of(number: int) -> str:
    return f"{tpu_info.device_type()}:{number}"


@functools.cache
def numbers_by_process() -> list[list[int]]:
    """The process with device 0 comes first."""
    found: dict[int, list[int]] = {}
    for number, info in enumerate(_engine.global_devices()):
        found.setdefault(info.process_index, []).append(number)
    return list(found.values())


def process_index() -> int:
    own = local_numbers()[0]
    return next(i for i, numbers in enumerate(numbers_by_process()) if own in numbers)


def attributes() -> list[dict[str, Any]]:
    """Of each device. Those that play a TPU have its coordinates."""
    tpu = tpu_info.simulated()
    played = tpu_types.device_attributes(tpu) if tpu and count() <= tpu.devices else []
    return [
        {**(played[number] if played else {}), **info.attributes, "name": name_of(number)}
        for number, info in enumerate(_engine.global_devices())
    ]


def host_index() -> int:
    process = job.process()
    return process.rank // process.local_count


@functools.cache
def announce() -> None:
    """Let the other processes know which host this one is on. It waits for none of them."""
    if job.process().count > 1:
        job.store().set(f"topology/{process_index()}", str(host_index()))


def hosts() -> list[int]:
    """The host of each device. Those of processes that have not announced theirs are guessed."""
    process, groups = job.process(), numbers_by_process()
    keys, known = [f"topology/{i}" for i in range(len(groups))], {}
    if process.local_count < process.count == len(groups):
        announce()
        known = {key: int(job.store().get(key)) for key in keys if job.store().check([key])}
    free = [rank // process.local_count for rank in range(len(groups))]
    for host in known.values():
        free.remove(host)
    found = [0] * count()
    for key, numbers in zip(keys, groups, strict=True):
        host = known[key] if key in known else free.pop(0)
        for number in numbers:
            found[number] = host
    return found
