"""The names of PyTorch/XLA 2.9, served by Podling."""

import podling
from podling.compile.regions import compile, step
from podling.distributed.spawn import launch
from podling.integrations import opt_in
from podling.runtime.devices import device, device_count, devices, manual_seed, real_devices
from podling.runtime.steps import sync
from torch_xla import runtime
from torch_xla._submodules import on_demand

__version__ = f"2.9.0+podling.{podling.__version__}"
__getattr__ = on_demand(__name__)
opt_in.watch_imports(__spec__)

__all__ = [
    "compile",
    "device",
    "device_count",
    "devices",
    "launch",
    "manual_seed",
    "real_devices",
    "runtime",
    "step",
    "sync",
]
