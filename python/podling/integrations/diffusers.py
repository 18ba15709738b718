"""Diffusers: its pipelines take xla only when it is wanted, and compile the denoiser once."""

from collections.abc import Callable
from typing import Any

import torch

from podling import _engine
from podling.compile import regions
from podling.integrations import opt_in
from podling.integrations.import_hooks import on_import, patch, wrap
from podling.runtime.devices import is_xla


class _WhileWanted:
    """With its XLA_AVAILABLE set, a pipeline keeps timesteps on the CPU, even for CUDA."""

    def __bool__(self) -> bool:
        return opt_in.is_wanted()


def _defer(pipeline: Any) -> None:
    if getattr(pipeline, "XLA_AVAILABLE", False):
        pipeline.XLA_AVAILABLE = _WhileWanted()


@patch("diffusers.utils.import_utils", "is_torch_xla_available")
def _is_available(original: Callable[[], bool]) -> bool:
    if caller := opt_in.loading_library():
        on_import(caller.f_globals["__name__"], _defer)
    return original()


def _cut() -> None:
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or not _engine.started():
        return
    if not (regions.inside() or _engine.Recorder.is_active()):  # the user has asked for one program
        _engine.flush()


@patch("diffusers.pipelines.pipeline_utils", "DiffusionPipeline.progress_bar")
def _begin_denoising(original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The first step's program would also hold the encoders, and so be another."""
    _cut()
    return original(*arguments, **options)


def _step(original: Callable[..., Any], scheduler: Any, *arguments: Any, **options: Any) -> Any:
    """A multistep solver's first and last steps differ, and each would compile the denoiser."""
    if is_xla(arguments[0] if arguments else options.get("model_output")):
        _cut()
    return original(scheduler, *arguments, **options)


def _cut_before_steps(module: Any) -> None:
    def adapt(kind: type) -> None:
        if "step" in vars(kind):
            wrap(kind, "step", _step)

    for kind in module.SchedulerMixin.__subclasses__():
        adapt(kind)
    module.SchedulerMixin.__init_subclass__ = classmethod(adapt)


on_import("diffusers.schedulers.scheduling_utils", _cut_before_steps)
