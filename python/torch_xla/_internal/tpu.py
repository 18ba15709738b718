"""This host's TPU. Asking starts no runtime."""

from podling.runtime import tpu_info

get_tpu_env = tpu_info.description
get_tpu_type = tpu_info.type_name
get_worker_ips = tpu_info.worker_addresses
num_available_chips = tpu_info.chip_count
num_available_devices = tpu_info.device_count
num_local_processes = tpu_info.process_count
num_logical_cores_per_chip = tpu_info.devices_per_chip
version = tpu_info.version
worker_id = tpu_info.worker_id


def num_tpu_workers() -> int:
    return len(get_worker_ips())
