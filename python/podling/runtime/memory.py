"""How much of a device's memory is in use."""

import os

from podling import _engine
from podling.runtime import devices


def get_memory_info(device: devices.Device = None) -> dict[str, int]:
    """Bytes of one device; under SPMD, of this process's first. It waits for no step.

    Where the plugin keeps no statistics, as on the CPU, Podling counts tensors, and for the peak
    each program's temporaries too. The limit is then the host's memory.
    """
    used, peak, limit = _engine.memory_stats(devices.index_of(device))
    if limit is None:
        limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return {
        "bytes_used": used,
        "bytes_limit": limit,
        "peak_bytes_used": peak,
        "kb_free": max(limit - used, 0) // 1024,
        "kb_total": limit // 1024,
    }
