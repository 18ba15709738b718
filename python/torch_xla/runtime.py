"""Which devices there are, and this process's place among them."""

from podling import _engine, _job, _presentation, _ranks, _topology
from podling._devices import device_count
from podling._disk_cache import initialize_cache as initialize_cache
from podling._plugins import set_device_type as set_device_type

device_type = _presentation.device_type
global_ordinal = _ranks.global_ordinal
global_runtime_device_attributes = _topology.attributes
global_runtime_device_count = _topology.count
host_index = _ranks.host_index
is_spmd = _ranks.is_spmd
local_ordinal = _ranks.local_ordinal
process_index = _topology.process_index
use_spmd = _ranks.use_spmd
world_size = _ranks.world_size
addressable_device_count = device_count


def addressable_runtime_device_count() -> int:
    return len(_engine.local_devices())


def local_process_count() -> int:
    return _job.process().local_count


def local_device_count() -> int:
    return local_process_count() * device_count()


def global_device_count() -> int:
    return 1 if is_spmd() else global_runtime_device_count()


def process_count() -> int:
    return len(_topology.numbers_by_process())


def using_pjrt() -> bool:
    return True
