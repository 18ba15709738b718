"""Connects the engine to PyTorch and to the interpreter, once, at import."""

import atexit
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from podling import _engine, diagnostics
from podling.checkpoint import torch_save
from podling.compile import kernels
from podling.distributed import process_group
from podling.integrations import import_hooks, pytorch
from podling.job import compiles
from podling.runtime import (
    attention_masks,
    decompositions,
    device_module,
    disk_cache,
    failures,
    fallback,
    plugins,
    precision,
    steps,
    tpu_info,
)
from podling_host.base.environment import variable

_dry_run: Any = None


def _start() -> Any:
    pytorch.run_backward_on_callers_thread()
    import_hooks.report()
    if _dry_run:
        return _dry_run.client()
    choice = plugins.choose()
    disk_cache.start()
    diagnostics.follow_variables()
    return choice


def _join_dry_run(folder: str) -> None:
    global _dry_run
    from podling.dry_run.recording import Recording

    _dry_run = Recording(folder)


def install() -> None:
    _engine.install(_start, decompositions.find_decomposition, fallback.warn_of_fallback)
    _engine.on_compile(compiles.observe)
    _engine.seed_all(torch.initial_seed())
    _engine.on_round(steps.run_closures)
    _engine.on_undo(failures.undo)
    # torch.compile would try to trace the hooks, and warn.
    register_optimizer_step_pre_hook(torch._disable_dynamo(failures.before_optimizer_step))
    register_optimizer_step_post_hook(torch._disable_dynamo(failures.after_optimizer_step))
    torch._register_device_module("xla", device_module)
    torch_save.register_device()
    process_group.register()
    attention_masks.register()
    kernels.install()
    compiles.warn_once(precision.PrecisionWarning, precision.slow_products)
    diagnostics.install()
    tpu_info.announce_simulation()
    atexit.register(_engine.prepare_exit)
    if folder := variable("PODLING_DRY_RUN"):
        _join_dry_run(folder)
    else:
        steps.finish_at_exit()
