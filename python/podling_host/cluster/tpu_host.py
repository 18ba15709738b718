"""What a TPU host knows before libtpu starts: its chips, and the slice that it is part of."""

import contextlib
import functools
import math
import time
import warnings
from dataclasses import astuple, dataclass
from pathlib import Path

from podling_host.base.environment import variable

PCI_DEVICES = Path("/sys/bus/pci/devices")
METADATA_SERVER = "metadata.google.internal"

TWO_DEVICES = "0x0027"  # v2 and v3
GENERATIONS = {
    TWO_DEVICES: "v3",
    "0x0056": "v4lite",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "7x",
}

_GOOGLE = "0x1ae0"
_TPU_8 = ("0x0083", "0x007c")
# "Processing accelerator" and "unassigned". Google's network cards and disks have other classes.
_TPU_CLASSES = ("0x12", "0xff")
_MEGASCALE = ("MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID", "MEGASCALE_COORDINATOR_ADDRESS")
_ATTEMPTS = 3
_SECONDS_TO_ANSWER = 3.0
_SECONDS_BETWEEN = 0.2
_MOST_BYTES = 1 << 20  # the server holds values of up to 256 KiB


def is_chip(vendor: str, model: str) -> bool:
    return vendor == _GOOGLE and (model in GENERATIONS or model in _TPU_8)


def _any_chips() -> list[str]:
    found = []
    for device in PCI_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if is_chip(vendor, model) or (
                vendor == _GOOGLE and (device / "class").read_text().startswith(_TPU_CLASSES)
            ):
                found.append(model)
    return found


def has_tpu() -> bool:
    """Of any generation, even one that is newer than Podling."""
    return bool(_any_chips())


def chips() -> list[str]:
    """The PCI device number of each that Podling knows."""
    return [model for model in _any_chips() if model in GENERATIONS]


def require_known_chips() -> None:
    if has_tpu() and not chips():
        model = _any_chips()[0]
        raise RuntimeError(
            f"this host has a TPU{' 8' * (model in _TPU_8)} (PCI device {model}), which this "
            "release of Podling does not know. Upgrade Podling, or set PJRT_DEVICE=CPU to use the "
            "CPU. To try it in one process, set PJRT_LIBRARY_PATH to libtpu.so."
        )


def listed(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def grid(name: str, text: str | None) -> tuple[int, ...] | None:
    sizes = listed(text)
    if not sizes:
        return None
    if len(sizes) not in (3, 4) or not all(s.isdecimal() and int(s) > 0 for s in sizes):
        raise RuntimeError(f"{name} is {text!r}, but must be a grid such as 2,2,1.")
    return tuple(map(int, sizes))


def preset_grid(*names: str) -> tuple[int, ...] | None:
    """From the first of the variables that is set."""
    return next((grid(name, variable(name)) for name in names if variable(name)), None)


def _ask(server: str, key: str) -> str | None:
    """An instance attribute, if there is one. http.client follows no proxy and no redirect."""
    import http.client

    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _SECONDS_BETWEEN)
        try:
            connection = http.client.HTTPConnection(server, timeout=_SECONDS_TO_ANSWER)
            with contextlib.closing(connection):
                path = f"/computeMetadata/v1/instance/attributes/{key}"
                connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
                response = connection.getresponse()
                text = response.read(_MOST_BYTES).decode(errors="replace").strip()
        except (OSError, http.client.HTTPException) as error:
            problem = str(error) or type(error).__name__
            continue
        if response.status in (200, 404):
            return text if response.status == 200 else None
        problem = f"HTTP status {response.status}"
    raise OSError(problem)


def _flat_yaml(text: str) -> dict[str, str]:
    pairs = (line.partition(":") for line in text.splitlines())
    return {key.strip(): value.strip().strip("'\"") for key, colon, value in pairs if colon}


@functools.cache
def _ask_all(server: str, _bus: Path) -> dict[str, str]:
    if not chips():
        return {}
    try:
        found = _flat_yaml(_ask(server, "tpu-env") or "")
        # Cloud TPU and Compute Engine each have an attribute for the worker's number.
        for name, key in (
            ("ACCELERATOR_TYPE", "accelerator-type"),
            ("WORKER_ID", "agent-worker-number"),
            ("WORKER_ID", "worker-id"),
        ):
            if not found.get(name) and (value := _ask(server, key)):
                found[name] = value
        # An endpoint is name:uid:address on Cloud TPU, and may be a bare name elsewhere.
        if endpoints := listed(_ask(server, "worker-network-endpoints")):
            found["TPU_WORKER_HOSTNAMES"] = ",".join(it.split(":", 2)[-1] for it in endpoints)
    except OSError as error:
        warnings.warn(
            f"The metadata server {server} does not answer ({error}), so this TPU host is taken "
            "to be the only one. Set TPU_SKIP_MDS_QUERY=1 and describe the slice with "
            "TPU_ACCELERATOR_TYPE, TPU_WORKER_HOSTNAMES and TPU_WORKER_ID.",
            stacklevel=1,
        )
        return {}
    return found


def metadata() -> dict[str, str]:
    """The server's `tpu-env` and more. It is asked once, and only by a host with TPU chips."""
    if variable("TPU_SKIP_MDS_QUERY"):
        return {}
    return dict(_ask_all(variable("GCE_METADATA_HOST") or METADATA_SERVER, PCI_DEVICES))


def _variables() -> dict[str, str]:
    """GKE's and Kaggle's variables, under the names that `tpu-env` has for them."""
    worker = ["CLOUD_TPU_TASK_ID", "TPU_WORKER_ID"]
    if variable("TPU_VISIBLE_CHIPS"):
        worker.reverse()  # in a process that has been given its chips, a task is not a host
    sources = {
        "ACCELERATOR_TYPE": ["TPU_ACCELERATOR_TYPE"],
        "WORKER_ID": worker,
        "TPU_WORKER_HOSTNAMES": ["TPU_WORKER_HOSTNAMES"],
        "TPU_PROCESS_BOUNDS": ["TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS"],
        "TPU_CHIPS_PER_PROCESS_BOUNDS": [
            "TPU_CHIPS_PER_PROCESS_BOUNDS",
            "TPU_CHIPS_PER_HOST_BOUNDS",
        ],
    }
    found = {key: next(filter(None, map(variable, names)), None) for key, names in sources.items()}
    return {key: value for key, value in found.items() if value}


def description() -> dict[str, str]:
    """From the variables if they name the hosts, else from the metadata server."""
    return _variables() if variable("TPU_WORKER_HOSTNAMES") else metadata() or _variables()


@dataclass(frozen=True)
class Slice:
    addresses: tuple[str, ...]  # in the order of the worker ids
    worker: int
    source: str


def own_slice() -> Slice | None:
    described = description()
    addresses = tuple(listed(described.get("TPU_WORKER_HOSTNAMES")))
    if not addresses:
        return None
    source = "TPU_WORKER_HOSTNAMES" if variable("TPU_WORKER_HOSTNAMES") else "the metadata server"
    worker = described.get("WORKER_ID", "") if len(addresses) > 1 else "0"
    if not (worker.isdecimal() and int(worker) < len(addresses)):
        raise RuntimeError(
            f"{source} names {len(addresses)} hosts, but this one's worker id is {worker!r}. "
            f"Set TPU_WORKER_HOSTNAMES, and TPU_WORKER_ID to a number below {len(addresses)}."
        )
    return Slice(addresses, int(worker), source)


@dataclass(frozen=True)
class Multislice:
    count: int
    index: int
    coordinator: str  # the first host of the first slice

    def variables(self) -> dict[str, str]:
        return dict(zip(_MEGASCALE, map(str, astuple(self)), strict=True))


def multislice() -> Multislice | None:
    """As GKE's variables or a queued resource's metadata describe the job's slices."""
    described = description()
    count, index, coordinator = (variable(it) or described.get(it, "") for it in _MEGASCALE)
    if count in ("", "1"):
        return None
    if not (count.isdecimal() and index.isdecimal() and int(index) < int(count) and coordinator):
        raise RuntimeError(
            f"MEGASCALE_NUM_SLICES is {count!r}, so MEGASCALE_SLICE_ID must be a number below it, "
            "and MEGASCALE_COORDINATOR_ADDRESS the first host of the first slice. They are "
            f"{index!r} and {coordinator!r}."
        )
    has_port = coordinator.count(":") == 1
    return Multislice(
        int(count), int(index), coordinator.split(":")[0] if has_port else coordinator
    )


def is_limited_to_this_host() -> bool:
    """Whether preset bounds leave out the other hosts, as people set them to try one of a pod."""
    processes = preset_grid("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS")
    if processes is None:
        return False
    each = preset_grid("TPU_CHIPS_PER_PROCESS_BOUNDS")
    if math.prod(processes) == 1:
        return True
    return each is not None and math.prod(processes) * math.prod(each) <= len(chips())
