"""Whether libraries should take xla. They import torch_xla wherever it is installed, so that
alone says nothing: there must be a TPU, or the user must have asked."""

import dis
import functools
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import FrameType
from typing import Any

import torch

from podling import _engine
from podling.integrations import import_hooks
from podling_host.base.environment import flag
from podling_host.cluster import tpu_host

_VARIABLES = (
    "CPU_NUM_DEVICES",
    "PJRT_DEVICE",
    "PJRT_LIBRARY_PATH",
    "PT_XLA_DEBUG",
    "PT_XLA_DEBUG_LEVEL",
    "USE_TORCH_XLA",
    "XLA_DOWNCAST_BF16",
    "XLA_METRICS_FILE",
    "XLA_SAVE_TENSORS_FILE",
    "XLA_USE_BF16",
    "XLA_USE_SPMD",
    # Set by the `podling` commands, and for the replicas that `spawn` starts
    "PODLING_AGENT",
    "PODLING_DRY_RUN",
    "PODLING_EXPLAIN",
    "PODLING_SIMULATE",
    "PODLING_STORE",
)
_INSTALLED = re.compile(r"/(site|dist)-packages/")
# These count as libraries even in a checkout, as after `pip install -e`.
_LIBRARIES = {"accelerate", "composer", "diffusers", "lightning", "peft", "transformers", "trl"}
_LIBRARIES |= {"podling", "podling_cli", "torch", "torch_xla"}

_is_imported = False
_has_tpu = functools.cache(tpu_host.has_tpu)


def is_wanted() -> bool:
    return _is_imported or any(map(flag, _VARIABLES)) or _has_tpu()


def replaces_gpu() -> bool:
    """Whether xla is in use or wanted, and PyTorch has no accelerator of its own."""
    return (_engine.started() or is_wanted()) and not torch.accelerator.is_available()


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_library(frame: FrameType) -> bool:
    if _package_of(frame) in ("__main__", "__mp_main__"):
        return False
    return _package_of(frame) in _LIBRARIES or bool(_INSTALLED.search(frame.f_code.co_filename))


def loading_library() -> FrameType | None:
    """The caller of a wrapped function, if that is a library's module while it is imported."""
    caller = sys._getframe()
    while caller.f_back and _package_of(caller) == "podling":
        caller = caller.f_back
    return caller if caller.f_code.co_name == "<module>" and is_library(caller) else None


@import_hooks.patch("accelerate.utils.imports", "is_torch_xla_available")
@import_hooks.patch("transformers.utils.import_utils", "is_torch_xla_available")
def _offer_xla_if_wanted(original: Callable[..., bool], *arguments: Any, **options: Any) -> bool:
    # Modules ask as they load, to import what they may need: the user can still ask after that.
    is_offered = is_wanted() or loading_library() is not None
    return is_offered and original(*arguments, **options)


def _note_importer(frame: FrameType | None) -> None:
    global _is_imported
    if frame is None or _is_imported:
        return
    is_import = frame.f_code.co_code[frame.f_lasti] == dis.opmap["IMPORT_NAME"]
    while frame.f_back and _package_of(frame) == "importlib":
        is_import, frame = True, frame.f_back
    _is_imported |= is_import and not is_library(frame)


class _Spec(import_hooks.ObservedSpec):
    def imported(self) -> None:
        _note_importer(sys._getframe(1).f_back)


def _is_watched(name: str) -> bool:
    return name.startswith("torch_xla.") and not _is_imported


def watch_imports(package: ModuleSpec) -> None:
    """For the code of `torch_xla` itself. The user's import often follows a library's."""
    _note_importer(sys._getframe(1).f_back)
    if not _is_imported:
        package.__class__ = _Spec
        for name in [it for it in sys.modules if it.startswith("torch_xla.")]:
            sys.modules[name].__spec__.__class__ = _Spec
        sys.meta_path.insert(0, import_hooks.Finder(_Spec, _is_watched))
