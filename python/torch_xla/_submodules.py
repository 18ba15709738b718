"""Lets `torch_xla.core.xla_model` follow a bare `import torch_xla`, without importing it all."""

import importlib
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any


def on_demand(package: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`."""

    def find(name: str) -> Any:
        if name.isidentifier() and not name.startswith("__") and find_spec(f"{package}.{name}"):
            return importlib.import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find


def alias(module: str, *names: str) -> None:
    """Lets `module.name` be imported as `module` itself, where PyTorch/XLA has several files."""
    for name in names:
        sys.modules[f"{module}.{name}"] = sys.modules[module]
        setattr(sys.modules[module], name, sys.modules[module])
