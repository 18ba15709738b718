"""The names of PyTorch/XLA 2.9, served by Podling."""

import importlib
from typing import Any

import podling
from podling.compile.regions import compile, step
from podling.distributed.spawn import launch
from podling.integrations import opt_in
from podling.runtime.devices import device, device_count, devices, manual_seed, real_devices
from podling.runtime.steps import sync
from torch_xla import _ops as _ops
from torch_xla import runtime
from torch_xla._submodules import alias, on_demand

__version__ = f"2.9.0+podling.{podling.__version__}"
opt_in.watch_imports(__spec__)
alias(__name__, "torch_xla", "version")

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

_HOMES = {
    "plugins": "experimental",
    "save_as_stablehlo": "stablehlo",
    "save_torch_model_as_stablehlo": "stablehlo",
    "tpu": "_internal",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return on_demand(__name__)(name)
