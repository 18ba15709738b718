"""The hosts of this job, and which of them this is, whatever has started it."""

from dataclasses import dataclass

from podling_host.base.environment import variable, whole_number
from podling_host.cluster import slurm, tpu_host

DEFAULT_PORT = 12355


@dataclass(frozen=True)
class Pod:
    addresses: tuple[str, ...]  # empty for those of other slices, unless a launcher names them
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


def _tpu_pod() -> Pod | None:
    # One who asks for another device on a host of a pod does not mean to wait for the others.
    device = "CPU" if variable("PODLING_SIMULATE") else variable("PJRT_DEVICE") or "TPU"
    wanted = variable("TPU_WORKER_HOSTNAMES") or device.upper() == "TPU"
    own = tpu_host.own_slice() if wanted else None
    if own is None:
        return None
    slices, size = tpu_host.multislice(), len(own.addresses)
    if size > 1 and tpu_host.is_limited_to_this_host():
        return None
    if slices is None:
        return Pod(own.addresses, own.worker, _port(), own.source) if size > 1 else None
    first = slices.index * size
    addresses = ("",) * first + own.addresses + ("",) * (slices.count * size - first - size)
    source = f"{own.source} and MEGASCALE_NUM_SLICES"
    return Pod((slices.coordinator, *addresses[1:]), first + own.worker, _port(), source)


def pod() -> Pod:
    if addresses := tuple(tpu_host.listed(variable("PODLING_HOSTS"))):
        return Pod(addresses, _index("PODLING_HOST_INDEX", addresses), _port(), "PODLING_HOSTS")
    if found := _tpu_pod():
        return found
    if addresses := slurm.hosts():
        index = _index("SLURM_NODEID", addresses)
        reached = addresses if len(addresses) > 1 else ("localhost",)
        return Pod(reached, index, _port(slurm.port()), "Slurm")
    return Pod(("localhost",), 0, _port(), "this host alone")


def slurm_process() -> tuple[int, int, int, int] | None:
    """Rank, count, local rank and local count, if `srun` has started several tasks on a node."""
    return None if variable("PODLING_HOSTS") else slurm.process()
