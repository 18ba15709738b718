"""Chooses the PJRT plugin."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from podling import _engine

Options = dict[str, bool | int | float | str]

PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA_CONTROL = Path("/dev/nvidiactl")

_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076"}
# PyTorch keeps a device's index in a signed byte.
_MOST_DEVICES = 127


def tpu_chip_count() -> int:
    def is_tpu(device: Path) -> bool:
        try:
            vendor, model = ((device / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            return False
        return vendor == _GOOGLE and model in _TPU_CHIPS

    return sum(is_tpu(device) for device in PCI_DEVICES.glob("*"))


def _cpu_options() -> Options:
    count = _engine.variable("CPU_NUM_DEVICES") or "1"
    if not (count.isascii() and count.isdigit() and 1 <= int(count) <= _MOST_DEVICES):
        raise RuntimeError(
            f"CPU_NUM_DEVICES is {count!r}, but must be a whole number from 1 to {_MOST_DEVICES}."
        )
    return {"cpu_device_count": int(count)}


@dataclass(frozen=True)
class _Plugin:
    requirement: str
    # (package, file in it), best first. The packages are never imported: some start JAX.
    files: tuple[tuple[str, str], ...]
    has_hardware: Callable[[], bool]
    options: Callable[[], Options] = dict
    path_variable: str | None = None

    def find(self) -> str | None:
        if self.path_variable and (path := _engine.variable(self.path_variable)):
            return path
        for package, name in self.files:
            top, _, rest = package.partition(".")
            spec = find_spec(top)
            for folder in (spec and spec.submodule_search_locations) or ():
                if (library := Path(folder, rest, name)).is_file():
                    return str(library)
        return None


# Best first.
_PLUGINS = {
    "TPU": _Plugin(
        "libtpu",
        (("libtpu", "libtpu.so"),),
        lambda: tpu_chip_count() > 0,
        path_variable="TPU_LIBRARY_PATH",
    ),
    "CUDA": _Plugin(
        "jax-cuda13-pjrt",
        tuple((f"jax_plugins.xla_cuda{major}", "xla_cuda_plugin.so") for major in (13, 12)),
        lambda: NVIDIA_CONTROL.exists(),
        # By default XLA takes most of the GPU's memory at once, which PyTorch may be sharing.
        lambda: {"preallocate": False},
    ),
    "CPU": _Plugin(
        "xla-cpu-pjrt",
        (("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so"),),
        lambda: True,
        _cpu_options,
    ),
}


def device_type() -> str:
    """The kind of device in use, or that would be. Only an unknown plugin is started to ask."""
    named = _engine.variable("PJRT_DEVICE")
    if _engine.started() or (_engine.variable("PJRT_LIBRARY_PATH") and not named):
        return _engine.platform().upper()
    if named is None:
        present = (name for name, it in _PLUGINS.items() if it.has_hardware() and it.find())
        return next(present, "CPU")
    if named.upper() not in _PLUGINS and not _engine.variable("PJRT_LIBRARY_PATH"):
        raise RuntimeError(
            f"PJRT_DEVICE is {named!r}, but the known devices are {', '.join(_PLUGINS)}. "
            "For another, set PJRT_LIBRARY_PATH to its PJRT plugin."
        )
    return named.upper()


def set_device_type(pjrt_device: str) -> None:
    if _engine.started() and pjrt_device.upper() != device_type():
        raise RuntimeError(
            f"set_device_type: the {device_type()} runtime has already started. "
            f"Choose {pjrt_device} before the first use of an xla device."
        )
    os.environ["PJRT_DEVICE"] = pjrt_device


def choose() -> tuple[str, Options]:
    """The plugin to load and its client's options."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # XLA's warnings, without its chatter
    if tpu_chip_count() == 0:
        # Any plugin named by a path may be libtpu, which would ask the cloud's metadata server.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"

    if path := _engine.variable("PJRT_LIBRARY_PATH"):
        if not Path(path).is_file():
            raise RuntimeError(f"PJRT_LIBRARY_PATH is {path!r}, but there is no such file.")
        # A client refuses options that it does not know, so they need the device's name.
        known = _PLUGINS.get((_engine.variable("PJRT_DEVICE") or "").upper())
        is_cpu = Path(path).name == _PLUGINS["CPU"].files[0][1]
        options = known.options() if known else _cpu_options() if is_cpu else {}
        return os.path.abspath(path), options

    name = device_type()
    plugin = _PLUGINS[name]
    path = plugin.find()
    if path is None:
        raise RuntimeError(
            f"the PJRT plugin for {name} is not installed. Run: pip install {plugin.requirement}"
        )
    if not plugin.has_hardware():
        raise RuntimeError(
            f"PJRT_DEVICE is {name}, but this machine has no {name} device. "
            "Unset it, or set PJRT_DEVICE=CPU."
        )
    return path, plugin.options()
