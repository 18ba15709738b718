"""Refuses, with a remedy, the installations in which the engine cannot be loaded safely."""

import importlib
from importlib import metadata

import torch

from podling_host.base.errors import REBUILD


def _release(version: str) -> str:
    # The CPU and CUDA builds of one release share their binary interface.
    return version.partition("+")[0]


def check_installation() -> str:
    """Return Podling's version, or raise ImportError."""
    versions = (it.version for it in metadata.distributions(name="torch_xla"))
    if original := next((it for it in versions if "podling" not in it), None):
        raise ImportError(
            f"torch-xla {original} is installed beside Podling, and both provide `torch_xla`. "
            f"Remove it, then restore the files that they shared:\n"
            f"  pip uninstall -y torch-xla\n  {REBUILD}"
        )
    try:
        build = importlib.import_module("podling._build")
    except ModuleNotFoundError:
        raise ImportError(
            f"Podling's engine is not built. Run `make build` in the checkout, or:\n  {REBUILD}"
        ) from None
    if _release(build.TORCH_VERSION) != _release(torch.__version__):
        raise ImportError(
            f"Podling was built for torch {build.TORCH_VERSION}, but torch {torch.__version__} is "
            f"installed. Build it again:\n  {REBUILD}\n"
            f"or go back to that torch:\n  pip install torch=={_release(build.TORCH_VERSION)}"
        )
    return str(build.VERSION)
