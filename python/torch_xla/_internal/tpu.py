"""This host's TPU. Asking starts no runtime."""

from podling import _presentation

get_tpu_env = _presentation.description
get_tpu_type = _presentation.type_name
get_worker_ips = _presentation.worker_addresses
num_available_chips = _presentation.chip_count
num_available_devices = _presentation.device_count
num_local_processes = _presentation.process_count
num_logical_cores_per_chip = _presentation.devices_per_chip
version = _presentation.version
worker_id = _presentation.worker_id


def num_tpu_workers() -> int:
    return len(get_worker_ips())
