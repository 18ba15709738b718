"""Which devices there are, and this process's place among them."""

from typing import Any

from podling import _engine, _job, _ranks
from podling._devices import device_count
from podling._plugins import device_type as device_type
from podling._plugins import set_device_type as set_device_type

global_ordinal = _ranks.global_ordinal
host_index = _ranks.host_index
is_spmd = _ranks.is_spmd
local_ordinal = _ranks.local_ordinal
use_spmd = _ranks.use_spmd
world_size = _ranks.world_size
addressable_device_count = device_count


def addressable_runtime_device_count() -> int:
    return len(_engine.local_devices())


def local_process_count() -> int:
    return _job.process().local_count


def local_device_count() -> int:
    return local_process_count() * device_count()


def global_runtime_device_count() -> int:
    return len(_engine.global_devices())


def global_device_count() -> int:
    return 1 if is_spmd() else global_runtime_device_count()


def global_runtime_device_attributes() -> list[dict[str, Any]]:
    return [
        {**info.attributes, "name": f"{device_type()}:{info.id}"}
        for info in _engine.global_devices()
    ]


def process_index() -> int:
    return _engine.process_index()


def process_count() -> int:
    return len({info.process_index for info in _engine.global_devices()})


def using_pjrt() -> bool:
    return True
