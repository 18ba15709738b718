"""What libtpu must be told, before it starts, of the chips that a process is to use."""

import functools
import math
import os
import sys

from podling_host.base.environment import variable, whole_number
from podling_host.cluster import discovery, tpu_host, tpu_types
from podling_host.cluster.tpu_host import chips as chips
from podling_host.cluster.tpu_host import listed, preset_grid

Grid = tuple[int, ...]

_GRIDS = {1: (1, 1, 1), 2: (1, 2, 1), 4: (2, 2, 1), 8: (2, 4, 1)}
_FIRST_PORT = 8476


def generation() -> str | None:
    """By the PCI bus, on which a v2 looks like a v3."""
    return next((tpu_host.GENERATIONS[chip] for chip in chips()), None)


def devices_per_chip() -> int:
    return 2 if tpu_host.TWO_DEVICES in chips() else 1


def _text(grid: Grid) -> str:
    return ",".join(map(str, grid))


def _visible() -> list[str]:
    return listed(variable("TPU_VISIBLE_CHIPS")) or [str(n) for n in range(len(chips()))]


def _hosts() -> tuple[tuple[str, ...], int]:
    """The slice's hosts and this one's worker id, which need not be its place in the job."""
    pod, found = discovery.pod(), tpu_host.own_slice()
    if len(pod.addresses) == 1:
        return ("localhost",), 0
    if found is None:
        return pod.addresses, pod.index
    if len(pod.addresses) % len(found.addresses):
        raise RuntimeError(
            f"{pod.source} names {len(pod.addresses)} hosts, but by {found.source} this TPU "
            f"slice has {len(found.addresses)}. Run the job on all hosts of each slice."
        )
    return found.addresses, found.worker


def slices() -> tpu_host.Multislice | None:
    """Of a job that has several. Its hosts tell, so they need not have been created together."""
    pod, own_hosts = discovery.pod(), _hosts()[0]
    size = len(own_hosts)
    if len(pod.addresses) == size:
        return None
    count, told = len(pod.addresses) // size, tpu_host.multislice()
    if told and told.count == count:
        return told
    index = pod.index // size
    own = [place // size for place, it in enumerate(pod.addresses) if it in own_hosts]
    if set(own) - {index}:
        raise RuntimeError(f"{pod.source} mixes the hosts of TPU slices. List them slice by slice.")
    return tpu_host.Multislice(count, index, pod.addresses[0])


def require_one_slice(count: int) -> None:
    if count > 1:
        raise RuntimeError(
            f"the job has {count} TPU slices, which only SPMD can join. Start one process on each "
            "host, and call xr.use_spmd() in place of torch_xla.launch or torchrun's replicas."
        )


def _megascale(local_count: int, alone: bool) -> dict[str, str]:
    """libtpu waits for as many slices as these variables say, or else as the metadata does."""
    found, told = None if alone else slices(), tpu_host.multislice()
    if found is None:
        return {"MEGASCALE_NUM_SLICES": "1", "MEGASCALE_SLICE_ID": "0"} if told else {}
    if local_count > 1:
        require_one_slice(found.count)
    return {} if found == told else found.variables()


def process_count() -> int:
    """On this host: one for each chip, unless a preset TPU_PROCESS_BOUNDS allows fewer."""
    count, bounds = len(_visible()), preset_grid("TPU_PROCESS_BOUNDS")
    if bounds is None:
        return count
    hosts = len(_hosts()[0])
    if math.prod(bounds) == hosts > 1:  # then it is the grid of the hosts
        return count
    return min(count, max(math.prod(bounds) // hosts, 1))


def _chips_each(local_count: int) -> int:
    each = preset_grid("TPU_CHIPS_PER_PROCESS_BOUNDS")
    if each and math.prod(each) * local_count <= len(chips()):
        return math.prod(each)
    return len(_visible()) if local_count == 1 else 1


def device_count() -> int:
    """Of this host's processes together."""
    count = process_count()
    return count * _chips_each(count) * devices_per_chip()


def _described_grid(*keys: str) -> list[Grid | None]:
    described = tpu_host.description()
    return [tpu_host.grid(f"the TPU's {key}", described.get(key)) for key in keys]


def _first_of_size(size: int, *grids: Grid | None) -> Grid | None:
    return next((grid[:3] for grid in grids if grid and math.prod(grid[:3]) == size), None)


def _chip_grid(count: int) -> Grid:
    """Of this many chips of a host."""
    described = _described_grid("TPU_CHIPS_PER_PROCESS_BOUNDS", "CHIPS_PER_HOST_BOUNDS")
    found = _first_of_size(count, preset_grid("TPU_CHIPS_PER_HOST_BOUNDS"), *described)
    return found or _GRIDS.get(count, (count, 1, 1))


def _host_grid(count: int) -> Grid:
    name = tpu_host.description().get("ACCELERATOR_TYPE", "")
    known = tpu_types.find(name)
    described = _described_grid("TPU_PROCESS_BOUNDS", "HOST_BOUNDS")
    others = preset_grid("TPU_HOST_BOUNDS"), known.host_grid if known else None, _GRIDS[1]
    if found := _first_of_size(count, *described, *others):
        return found
    raise RuntimeError(
        f"the job has {count} TPU hosts, but nothing gives their grid (the type is {name!r}). "
        "Set TPU_ACCELERATOR_TYPE, such as v5litepod-16, or TPU_HOST_BOUNDS, such as 2,2,1."
    )


def _process_grid(hosts: int, local_count: int, each: Grid) -> Grid:
    preset = preset_grid("TPU_PROCESS_BOUNDS")
    if preset and math.prod(preset) == hosts * local_count:
        return preset
    # Each of a 7x chip's two halves is a device on the bus, and a fourth axis counts them.
    halves = (2,) if generation() == "7x" else ()
    own = _chip_grid(local_count * math.prod(each) // math.prod(halves))
    sizes = zip(_host_grid(hosts), own, each, strict=False)
    return (*(across * within // together for across, within, together in sizes), *halves)


def _one_of_several(local_rank: int, local_count: int) -> dict[str, str]:
    (addresses, worker), each = _hosts(), _chips_each(local_count)
    used, present = local_count * each, len(chips())
    if used > present or (used < present and len(addresses) > 1):
        raise RuntimeError(
            f"{local_count} processes were started on this host, but it has {present} TPU chips. "
            f"Start {present}, or start one and call torch_xla.launch or use_spmd."
        )
    visible, task = _visible(), worker * local_count + local_rank
    if len(visible) == each:  # whatever started this process has placed it
        task = whole_number("CLOUD_TPU_TASK_ID", task, most=len(addresses) * local_count - 1)
    else:
        pool = visible if len(visible) >= used else [str(n) for n in range(present)]
        visible = pool[local_rank * each : (local_rank + 1) * each]
    peers = listed(variable("TPU_PROCESS_ADDRESSES"))
    if len(peers) != len(addresses) * local_count or not all(":" in peer for peer in peers):
        peers = [f"{host}:{_FIRST_PORT + n}" for host in addresses for n in range(local_count)]
    together = _chip_grid(each)
    variables = {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _text(together),
        "TPU_PROCESS_BOUNDS": _text(_process_grid(len(addresses), local_count, together)),
        "CLOUD_TPU_TASK_ID": str(task),
        "TPU_VISIBLE_CHIPS": ",".join(visible),
        "TPU_PROCESS_PORT": peers[task].rpartition(":")[2],
        "TPU_PROCESS_ADDRESSES": ",".join(peers),
    }
    if variable("TPU_WORKER_HOSTNAMES") and len(addresses) > 1:
        variables["TPU_WORKER_ID"] = str(worker)  # CLOUD_TPU_TASK_ID no longer tells it
    return variables


def _one_for_each_host(addresses: tuple[str, ...], worker: int, count: int) -> dict[str, str]:
    """A process that has `count` chips."""
    halves = 2 if generation() == "7x" and count > 1 else 1
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _text(_chip_grid(count // halves)),
        "TPU_PROCESS_BOUNDS": _text(_host_grid(len(addresses))),
        "CLOUD_TPU_TASK_ID": str(worker),
        "TPU_PROCESS_PORT": str(_FIRST_PORT),
        "TPU_PROCESS_ADDRESSES": ",".join(f"{host}:{_FIRST_PORT}" for host in addresses),
    }


def _whole_host() -> dict[str, str]:
    """Nothing, as long as what libtpu will find out by itself is the job that is running."""
    (addresses, worker), found = _hosts(), tpu_host.own_slice()
    bounds, peers = preset_grid("TPU_PROCESS_BOUNDS"), listed(variable("TPU_PROCESS_ADDRESSES"))
    told = [math.prod(bounds) if bounds else len(found.addresses) if found else 1]
    if all(count == len(addresses) for count in told + [len(peers)] * bool(peers)):
        return {}
    return _one_for_each_host(addresses, worker, len(chips() if len(addresses) > 1 else _visible()))


def prepare(local_rank: int, local_count: int, alone: bool = False) -> None:
    """For one of a host's processes, or with `alone` for one that has a chip and no peers.
    What is preset stays, unless it contradicts the number of processes."""
    if not chips():
        return
    megascale = _megascale(local_count, alone)
    if alone:
        own = _one_for_each_host(("localhost",), 0, 1) | {"TPU_VISIBLE_CHIPS": _visible()[0]}
    else:
        own = _one_of_several(local_rank, local_count) if local_count > 1 else _whole_host()
    os.environ.update(own | megascale)
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    if generation() == "v4":
        os.environ.setdefault("TPU_MEGACORE", "megacore_dense")


@functools.cache
def explain_xrt_config() -> None:
    if variable("XRT_TPU_CONFIG"):
        print(
            "podling: XRT_TPU_CONFIG is ignored. A script now runs on the TPU's own hosts and "
            "finds the chips by itself, or with PJRT_DEVICE=TPU. To start it on all hosts of a "
            "pod: podling run --tpu NAME -- python SCRIPT",
            file=sys.stderr,
        )
