"""PJRT plugins of other vendors, which PJRT_DEVICE then names."""

import os
from importlib import metadata
from typing import Any

from podling import _engine
from podling.job import job
from podling.runtime import plugins, ranks

_registered: dict[str, "DevicePlugin"] = {}


class DevicePlugin:
    """To be subclassed. The defaults describe one chip."""

    def library_path(self) -> str:
        raise NotImplementedError(f"{type(self).__name__} must define library_path.")

    def host_index(self) -> int:
        return ranks.host_index()

    def configure_single_process(self) -> None:
        """Called before the runtime starts under `spawn(nprocs=1)`."""

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Called before the runtime starts in each replica's process."""

    def physical_chip_count(self) -> int:
        return 1

    def client_create_options(self) -> dict[str, Any]:
        return {}

    def requires_xla_coordinator(self) -> bool:
        """Among several processes, a plugin gets the job's store in any case."""
        return False


def register_plugin(name: str, device_plugin: DevicePlugin) -> None:
    def options() -> dict[str, Any]:
        if job.is_standalone():
            device_plugin.configure_single_process()
        elif ranks.replicated():
            process = job.process()
            device_plugin.configure_multiprocess(process.local_rank, process.local_count)
        return device_plugin.client_create_options()

    _registered[name.upper()] = device_plugin
    plugins.register(name, device_plugin.library_path, options, device_plugin.physical_chip_count)


def register_installed_plugins() -> None:
    for entry in metadata.entry_points(group="torch_xla.plugins"):
        register_plugin(entry.name, entry.load()())


def default() -> DevicePlugin:
    """The registered plugin that PJRT_DEVICE names."""
    return _registered[(plugins.named_device() or plugins.device_type()).upper()]


def use_dynamic_plugins() -> None:
    """A registered plugin serves without this too."""
    if _engine.started():
        raise RuntimeError("use_dynamic_plugins: call it before the first use of an xla device.")
    os.environ["PJRT_DYNAMIC_PLUGINS"] = "1"


def using_dynamic_plugins() -> bool:
    name = plugins.named_device() or plugins.device_type()
    return os.environ.get("PJRT_DYNAMIC_PLUGINS") == "1" and name.upper() != "CPU"
