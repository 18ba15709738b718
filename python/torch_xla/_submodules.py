"""Lets `torch_xla.core.xla_model` follow a bare `import torch_xla`, without importing it all."""

import importlib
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
