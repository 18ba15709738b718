"""Leads XLA's GPU compiler to the libdevice and ptxas that pip has installed."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from podling_host.base.environment import variable

_FLAG = "--xla_gpu_cuda_data_dir"


def _installed(library: str) -> Path | None:
    spec = find_spec("nvidia")
    name = "cuda_nvcc" if Path(library).parent.name == "xla_cuda12" else "cu13"
    roots = (Path(it, name) for it in (spec and spec.submodule_search_locations) or ())
    return next((root for root in roots if (root / "nvvm/libdevice").is_dir()), None)


def prepare(library: str | None) -> None:
    """Before that plugin is loaded. Left alone, it prefers any toolkit of the system's, however
    old, and looks for pip's only in its own site-packages."""
    flags, root = variable("XLA_FLAGS") or "", _installed(library or "")
    # Without a leading dash, the variable names a file of flags.
    if root and _FLAG not in flags and flags.lstrip()[:1] in ("", "-"):
        quoted = re.sub(r'["\\]', r"\\\g<0>", str(root))
        os.environ["XLA_FLAGS"] = f'{_FLAG}="{quoted}" {flags}'.strip()
