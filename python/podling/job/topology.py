"""Every device of the job: its number, and which process has it.

A device's number is its place in the order of PJRT's ids, and a program's replicas and partitions
have that order. libtpu gives out ids by coordinates, so they need not follow the hosts' numbers.
"""

import functools

from podling import _engine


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
