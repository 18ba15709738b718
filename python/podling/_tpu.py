"""This host's TPU chips, and what libtpu must be told to give each a process."""

from pathlib import Path

from podling._environment import variable

PCI_DEVICES = Path("/sys/bus/pci/devices")

_GOOGLE = "0x1ae0"
_TWO_DEVICES = "0x0027"  # v2 and v3
_CHIPS = {_TWO_DEVICES, "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
_GRIDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_FIRST_PORT = 8476


def chips() -> list[str]:
    """The PCI device number of each."""
    found = []
    for device in PCI_DEVICES.glob("*"):
        try:
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            continue
        if vendor == _GOOGLE and model in _CHIPS:
            found.append(model)
    return found


def device_count() -> int:
    return sum(2 if chip == _TWO_DEVICES else 1 for chip in chips())


def process_variables(rank: int) -> dict[str, str]:
    """For the process that owns the chip of this number."""
    count = len(chips())
    grid = variable("TPU_CHIPS_PER_HOST_BOUNDS") or _GRIDS.get(count, f"{count},1,1")
    return {
        "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": grid,
        "CLOUD_TPU_TASK_ID": str(rank),
        "TPU_VISIBLE_CHIPS": str(rank),
        "TPU_PROCESS_PORT": str(_FIRST_PORT + rank),
        "TPU_PROCESS_ADDRESSES": ",".join(f"localhost:{_FIRST_PORT + i}" for i in range(count)),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
