"""Which devices there are, and this process's place among them."""

from typing import Any

from podling import _engine
from podling.distributed import exchange
from podling.job import compiles, job, topology
from podling.parallel import automatic
from podling.runtime import ranks, tpu_info
from podling.runtime.devices import device_attributes, device_count, index_of
from podling.runtime.disk_cache import initialize_cache as initialize_cache
from podling.runtime.plugins import set_device_type as set_device_type
from podling_host.cluster import discovery

device_type = tpu_info.device_type
global_ordinal = ranks.global_ordinal
global_runtime_device_attributes = device_attributes
global_runtime_device_count = topology.count
get_num_cached_compilation_graph = compiles.count
host_index = ranks.host_index
is_spmd = ranks.is_spmd
local_ordinal = ranks.local_ordinal
process_index = topology.process_index
use_spmd = automatic.use_spmd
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


def runtime_device_attributes(device: str) -> dict[str, Any]:
    return device_attributes()[topology.local_numbers()[index_of(device)]]


def get_master_ip() -> str:
    """The address of the host that has device 0. On several hosts, all ranks must call it."""
    pod = discovery.pod()
    if len(pod.addresses) == 1:
        return "localhost"
    return exchange.gather("get_master_ip", pod.addresses[pod.index].encode())[0].decode()


def is_bf16_supported() -> bool:
    return True


def using_pjrt() -> bool:
    return True
