"""The hosts of this job, and which of them this is, whatever has started it."""

from dataclasses import dataclass

from podling_host.base.environment import variable, whole_number
from podling_host.cluster import slurm, tpu_host

DEFAULT_PORT = 12355


@dataclass(frozen=True)
class Pod:
    addresses: tuple[str, ...]
    index: int
    port: int  # of the job's store, on the first host
    source: str  # what named the hosts, for messages


def _port(default: int = DEFAULT_PORT) -> int:
    name = "PODLING_PORT" if variable("PODLING_PORT") else "MASTER_PORT"
    return whole_number(name, default, most=65535)


def _index(name: str, addresses: tuple[str, ...]) -> int:
    if len(addresses) > 1 and not variable(name):
        raise RuntimeError(
            f"the job has {len(addresses)} hosts, but {name} does not say which this one is. "
            f"Set it on each host, from 0 to {len(addresses) - 1}."
        )
    return whole_number(name, 0, most=len(addresses) - 1)


def _tpu_slice() -> tpu_host.Slice | None:
    # One who asks for another device on a host of a pod does not mean to wait for the others.
    device = "CPU" if variable("PODLING_SIMULATE") else variable("PJRT_DEVICE") or "TPU"
    wanted = variable("TPU_WORKER_HOSTNAMES") or device.upper() == "TPU"
    found = tpu_host.own_slice() if wanted else None
    if found and found.count > 1:
        raise RuntimeError(
            f"the job has {found.count} TPU slices, but {found.source} names the hosts of only "
            "one. Set PODLING_HOSTS to the hosts of all, and PODLING_HOST_INDEX on each."
        )
    return found if found and len(found.addresses) > 1 else None


def pod() -> Pod:
    if addresses := tuple(tpu_host.listed(variable("PODLING_HOSTS"))):
        return Pod(addresses, _index("PODLING_HOST_INDEX", addresses), _port(), "PODLING_HOSTS")
    if (found := _tpu_slice()) and not tpu_host.is_limited_to_this_host():
        return Pod(found.addresses, found.worker, _port(), found.source)
    if addresses := slurm.hosts():
        index = _index("SLURM_NODEID", addresses)
        reached = addresses if len(addresses) > 1 else ("localhost",)
        return Pod(reached, index, _port(slurm.port()), "Slurm")
    return Pod(("localhost",), 0, _port(), "this host alone")


def slurm_process() -> tuple[int, int, int, int] | None:
    """Rank, count, local rank and local count, if `srun` has started several tasks on a node."""
    return None if variable("PODLING_HOSTS") else slurm.process()
