"""Which devices there are, and this process's place among them."""

from podling import _engine
from podling.job import job, topology
from podling.runtime import ranks, tpu_info
from podling.runtime.devices import device_attributes, device_count
from podling.runtime.disk_cache import initialize_cache as initialize_cache
from podling.runtime.plugins import set_device_type as set_device_type

device_type = tpu_info.device_type
global_ordinal = ranks.global_ordinal
global_runtime_device_attributes = device_attributes
global_runtime_device_count = topology.count
host_index = ranks.host_index
is_spmd = ranks.is_spmd
local_ordinal = ranks.local_ordinal
process_index = topology.process_index
use_spmd = ranks.use_spmd
world_size = ranks.world_size
addressable_device_count = device_count


def addressable_runtime_device_count() -> int:
    return len(_engine.local_devices())


def local_process_count() -> int:
    return job.process().local_count


def local_device_count() -> int:
    return local_process_count() * device_count()


def global_device_count() -> int:
    return 1 if is_spmd() else global_runtime_device_count()


def process_count() -> int:
    return len(topology.numbers_by_process())


def using_pjrt() -> bool:
    return True
