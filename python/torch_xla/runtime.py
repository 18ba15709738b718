"""Which devices there are, and this process's place among them."""

from typing import Any

from podling import _engine
from podling._devices import device_count
from podling._plugins import device_type as device_type
from podling._plugins import set_device_type as set_device_type

addressable_device_count = local_device_count = addressable_runtime_device_count = device_count


def global_runtime_device_count() -> int:
    return len(_engine.global_devices())


global_device_count = global_runtime_device_count


def global_runtime_device_attributes() -> list[dict[str, Any]]:
    return [
        {**info.attributes, "name": f"{device_type()}:{info.id}"}
        for info in _engine.global_devices()
    ]


def process_index() -> int:
    return _engine.process_index()


def process_count() -> int:
    return len({info.process_index for info in _engine.global_devices()})


host_index = process_index


def world_size() -> int:
    """The number of replicas. A process that was not launched as one of several is the only one."""
    return 1


def local_ordinal() -> int:
    return _engine.current_device()


def global_ordinal() -> int:
    return _engine.local_devices()[local_ordinal()].id


def is_spmd() -> bool:
    return False
