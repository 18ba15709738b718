"""Chooses the runtime: a PJRT plugin, or jaxlib for several processes on the CPU."""

import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from podling import _engine
from podling.job import job, signing, watchdog
from podling.runtime import cuda_toolkit, default_seed
from podling_host.base.environment import flag, fraction, variable, whole_number
from podling_host.cluster import discovery, tpu, tpu_flags, tpu_host, tpu_types

Options = dict[str, bool | int | float | str | list[int]]

NVIDIA_CONTROL = Path("/dev/nvidiactl")
# PyTorch keeps a device's index in a signed byte.
_MOST_DEVICES = 127


def cpu_count() -> int:
    """How many devices the CPU of this host plays."""
    tpu = tpu_types.find(variable("PODLING_SIMULATE") or "")
    return whole_number("CPU_NUM_DEVICES", tpu.devices_per_host if tpu else 1, 1, _MOST_DEVICES)


def _cpus_per_replica_process() -> int:
    return whole_number("PODLING_DEVICES_PER_PROCESS", 1, 1, _MOST_DEVICES)


def _own_cpu_count() -> int:
    return _cpus_per_replica_process() if job.mode() == _engine.Mode.REPLICAS else cpu_count()


def _cpu_options() -> Options:
    return {"cpu_device_count": _own_cpu_count()}


def _cuda_options() -> Options:
    cuda_toolkit.prepare(variable("PJRT_LIBRARY_PATH") or _PLUGINS["CUDA"].find())
    # By default XLA takes most of the GPU's memory at once, which PyTorch may be sharing.
    # Even so it would stop at three quarters, which is less than `podling fit` counts on.
    options: Options = {
        "preallocate": flag("PJRT_ALLOCATOR_PREALLOCATE"),
        "memory_fraction": fraction("PJRT_ALLOCATOR_FRACTION", 0.95),
    }
    if flag("PJRT_ALLOCATOR_CUDA_ASYNC"):
        options["allocator"] = "cuda_async"
    if (process := job.process()).count > 1:
        options |= {"node_id": process.rank, "num_nodes": process.count}
        if process.local_count > 1:
            # Ray, and srun with --gpus-per-task, show each process only its own.
            has_one = len(tpu_host.listed(variable("CUDA_VISIBLE_DEVICES"))) == 1
            options["visible_devices"] = [0 if has_one else process.local_rank]
    return options


def _tpu_options() -> Options:
    process, knows_others = job.process(), len(discovery.pod().addresses) > 1
    is_cut_off = process.count > process.local_count and not knows_others
    if is_cut_off and tpu_host.is_limited_to_this_host():
        raise RuntimeError(
            "the job has several hosts, but TPU_HOST_BOUNDS or TPU_PROCESS_BOUNDS keeps this one's "
            "chips to themselves. Unset it; under Ray, which sets it, start the nodes with "
            "RAY_EXPERIMENTAL_NOSET_TPU_VISIBLE_CHIPS=1."
        )
    tpu.prepare(process.local_rank, process.local_count, job.is_standalone())
    library = variable("PJRT_LIBRARY_PATH") or _PLUGINS["TPU"].find()
    if library and (generation := tpu.generation()):
        os.environ["LIBTPU_INIT_ARGS"] = tpu_flags.init_args(generation, library)
    # By default a launch would block until the program before it has ended.
    return {"max_inflight_computations": 32}


@dataclass(frozen=True)
class _Plugin:
    requirement: str
    # (package, file in it), best first. The packages are never imported: some start JAX.
    files: tuple[tuple[str, str], ...]
    has_hardware: Callable[[], bool]
    options: Callable[[], Options] = dict
    path: Callable[[], str | None] = lambda: None  # one that the user has given
    chip_count: Callable[[], int] | None = None  # where each has a process of its own

    def find(self) -> str | None:
        if path := self.path():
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
        "'podling[tpu]'",
        (("libtpu", "libtpu.so"),),
        tpu_host.has_tpu,
        _tpu_options,
        path=lambda: variable("TPU_LIBRARY_PATH"),
    ),
    "CUDA": _Plugin(
        "'podling[cuda]'",
        tuple((f"jax_plugins.xla_cuda{major}", "xla_cuda_plugin.so") for major in (13, 12)),
        lambda: NVIDIA_CONTROL.exists(),
        _cuda_options,
        chip_count=lambda: max(torch.cuda.device_count(), 1),
    ),
    "CPU": _Plugin(
        "xla-cpu-pjrt",
        (("xla_plugins.xla_cpu_pjrt", "xla_cpu_pjrt.so"),),
        lambda: True,
        _cpu_options,
    ),
}


def register(
    name: str, path: Callable[[], str], options: Callable[[], Options], chips: Callable[[], int]
) -> None:
    """A plugin that PJRT_DEVICE can name."""
    _PLUGINS[name.upper()] = _Plugin(name, (), lambda: True, options, path=path, chip_count=chips)


def named_device() -> str | None:
    # A framework that takes the simulated TPU for a real one may set PJRT_DEVICE.
    return "CPU" if variable("PODLING_SIMULATE") else variable("PJRT_DEVICE")


def device_type() -> str:
    """The kind of device in use, or that would be. Only an unknown plugin is started to ask."""
    named = named_device()
    if _engine.started() or (variable("PJRT_LIBRARY_PATH") and not named):
        return _engine.platform().upper()
    if named is None and tpu_host.has_tpu():  # it bills, so the CPU never stands in unasked
        return "TPU"
    if named is None:
        present = (name for name, it in _PLUGINS.items() if it.has_hardware() and it.find())
        return next(present, "CPU")
    if named.upper() not in _PLUGINS and not variable("PJRT_LIBRARY_PATH"):
        raise RuntimeError(
            f"PJRT_DEVICE is {named!r}, but the known devices are {', '.join(_PLUGINS)}. "
            "For another, set PJRT_LIBRARY_PATH to its PJRT plugin."
        )
    return named.upper()


def set_device_type(pjrt_device: str) -> None:
    is_played = pjrt_device.upper() == "TPU" and variable("PODLING_SIMULATE")
    if _engine.started() and pjrt_device.upper() != device_type() and not is_played:
        raise RuntimeError(
            f"set_device_type: the {device_type()} runtime has already started. "
            f"Choose {pjrt_device} before the first use of an xla device."
        )
    os.environ["PJRT_DEVICE"] = pjrt_device


@dataclass(frozen=True)
class Host:
    device_count: int
    process_count: int


def host() -> Host:
    """What `spawn` has to start. It is found without starting a runtime."""
    if count := job.current().played_devices:
        return Host(count, count)
    kind = "unknown" if variable("PJRT_LIBRARY_PATH") and not named_device() else device_type()
    if kind in _PLUGINS and (chips := _PLUGINS[kind].chip_count):
        return Host(chips(), chips())
    if kind == "TPU":
        tpu_host.require_known_chips()
        return Host(tpu.device_count(), tpu.process_count())
    if kind != "CPU":
        raise RuntimeError(
            "spawn: Podling cannot count the devices of a plugin that it does not know. Set "
            "PJRT_DEVICE to TPU, CUDA or CPU if it is one of those, or use SPMD."
        )
    count, each = cpu_count(), _cpus_per_replica_process()
    if each not in (1, count):
        raise RuntimeError(
            f"PODLING_DEVICES_PER_PROCESS is {each}, but on the CPU must be 1 or all {count}."
        )
    if each < count:
        _require_jaxlib()
    return Host(count, count // each)


def _require_jaxlib() -> None:
    if not find_spec("jax"):
        raise RuntimeError(
            "several processes on the CPU need JAX. Run: pip install 'podling[simulate]'"
        )


def import_before_fork() -> None:
    """What each replica would otherwise import for itself."""
    if device_type() == "CPU" and find_spec("jax"):
        import_module("podling.runtime.jaxlib")


@dataclass(frozen=True)
class Choice:
    path: str
    options: Options
    store: Any = None
    secret: str = ""  # which signs what the plugin keeps in the store


_starting = threading.Lock()
_jaxlib_client: Any = None


def choose() -> Any:
    """A Choice, or jaxlib's client. Several threads may ask; the engine takes one answer."""
    global _jaxlib_client
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # XLA's warnings, without its chatter
    if not tpu_host.has_tpu():
        # Any plugin named by a path may be libtpu, which would ask the cloud's metadata server.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    if job.process().rank == 0:
        tpu.explain_xrt_config()
    _engine.set_mode(job.mode())
    watchdog.start()
    if job.mode() == _engine.Mode.SPMD:
        default_seed.seed_spmd_host()
    if job.process().count == 1:
        return Choice(*_find_plugin())
    if variable("PJRT_LIBRARY_PATH") or device_type() != "CPU":
        return Choice(*_find_plugin(), job.current().connect(), signing.tag("PJRT").hex())
    _require_jaxlib()
    from podling.runtime import jaxlib

    with _starting:
        _jaxlib_client = _jaxlib_client or jaxlib.Client(_own_cpu_count())
    return _jaxlib_client


def _find_plugin() -> tuple[str, Options]:
    if path := variable("PJRT_LIBRARY_PATH"):
        if not Path(path).is_file():
            raise RuntimeError(f"PJRT_LIBRARY_PATH is {path!r}, but there is no such file.")
        # A client refuses options that it does not know, so they need the device's name.
        known = _PLUGINS.get((named_device() or "").upper())
        is_cpu = Path(path).name == _PLUGINS["CPU"].files[0][1]
        options = known.options() if known else _cpu_options() if is_cpu else {}
        return os.path.abspath(path), options

    name = device_type()
    plugin = _PLUGINS[name]
    if name == "TPU":
        tpu_host.require_known_chips()
    path = plugin.find()
    if path is None:
        instead = "" if named_device() else " To use the CPU instead, set PJRT_DEVICE=CPU."
        raise RuntimeError(
            f"the PJRT plugin for {name} is not installed.{instead} "
            f"Run: pip install {plugin.requirement}"
        )
    if not plugin.has_hardware():
        raise RuntimeError(
            f"PJRT_DEVICE is {name}, but this machine has no {name} device. "
            "Unset it, or set PJRT_DEVICE=CPU."
        )
    return path, plugin.options()
