"""The TPU that torch_xla's names show: this host's own, or the one that the CPU plays.

Nothing here starts a runtime, because frameworks ask before they fork.
"""

import math
import os
import re
import sys

from podling.job import job
from podling.runtime import plugins
from podling_host.base.environment import variable, whole_number
from podling_host.cluster import discovery, tpu, tpu_host, tpu_types


def simulated() -> tpu_types.TpuType | None:
    name = variable("PODLING_SIMULATE")
    try:
        return tpu_types.parse(name) if name else None
    except ValueError as error:
        raise RuntimeError(f"PODLING_SIMULATE: {error}") from None


def simulated_slices() -> int:
    return whole_number("MEGASCALE_NUM_SLICES", 1, least=1) if simulated() else 1


def slice_count() -> int:
    is_real = tpu.chips() and (plugins.named_device() or "TPU").upper() == "TPU"
    found = tpu.slices() if is_real else None
    return found.count if found else simulated_slices()


def announce_simulation() -> None:
    """Once in a job: on its first host, in the process that starts the others."""
    kind = tpu_types.find(variable("PODLING_SIMULATE") or "")
    is_first = {variable("PODLING_HOST_INDEX"), variable("RANK")} <= {None, "0"}
    if kind and is_first and variable("PODLING_SIMULATE_ANNOUNCED") != kind.name:
        os.environ["PODLING_SIMULATE_ANNOUNCED"] = kind.name
        print(
            f"podling: the CPU plays a TPU {kind.name}, with its own speed, memory and rounding.",
            file=sys.stderr,
        )


def device_type() -> str:
    return "TPU" if simulated() else plugins.device_type()


def devices_per_chip() -> int:
    """As the PCI bus has it, where each half of a 7x counts as a chip."""
    if kind := simulated():
        return 2 if kind.generation in ("v2", "v3") else 1
    return tpu.devices_per_chip()


def device_count() -> int:
    """Of this host's TPU, which may have none."""
    return plugins.cpu_count() if simulated() else len(tpu.chips()) * devices_per_chip()


def chip_count() -> int:
    return math.ceil(device_count() / devices_per_chip())


def process_count() -> int:
    """How many `spawn` starts, or has started, on this host."""
    if (started := job.process().local_count) > 1:
        return started
    return plugins.host().process_count if simulated() else max(tpu.process_count(), 1)


def description() -> dict[str, str]:
    """As the metadata server's `tpu-env`. It raises OSError on a host with no TPU."""
    if kind := simulated():
        pod = discovery.pod()
        size = max(len(pod.addresses) // simulated_slices(), 1)
        first = pod.index // size * size
        return {
            "ACCELERATOR_TYPE": kind.accelerator_type,
            "WORKER_ID": str(pod.index - first),
            "TPU_WORKER_HOSTNAMES": ",".join(pod.addresses[first : first + size]),
            "TPU_PROCESS_BOUNDS": ",".join(map(str, kind.host_grid)),
            "TPU_CHIPS_PER_PROCESS_BOUNDS": ",".join(map(str, kind.host_chip_grid)),
        }
    generation = tpu.generation()
    if generation is None:
        raise OSError(
            "this host has no TPU. To let the CPU play one: podling run --simulate v5e-8 -- COMMAND"
        )
    cores = chip_count() * (2 if generation in ("v3", "v4", "v5p") else 1)
    name = f"{generation}-{cores}".replace("v5e", "v5litepod").replace("7x", "tpu7x")
    return {"ACCELERATOR_TYPE": name, "WORKER_ID": "0"} | tpu_host.description()


def type_name() -> str:
    return description()["ACCELERATOR_TYPE"]


def version() -> int:
    """5 for a v5e or a v5p."""
    number = re.match(r"\D*(\d+)", name := type_name())
    if number is None:
        raise OSError(f"the TPU's type is {name!r}, but must be one such as v5litepod-8.")
    return int(number[1])


def worker_id() -> int:
    return int(description()["WORKER_ID"])


def worker_addresses() -> list[str]:
    found = tpu_host.listed(description().get("TPU_WORKER_HOSTNAMES"))
    return found if len(found) > 1 else ["localhost"]
