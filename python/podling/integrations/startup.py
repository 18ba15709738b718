"""Connects the engine to PyTorch and to the interpreter, once, at import."""

import atexit
import functools
from typing import Any, Protocol

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from podling import _engine, diagnostics
from podling.checkpoint import torch_save
from podling.compile import kernels
from podling.distributed import backend
from podling.integrations import import_hooks, pytorch
from podling.integrations.pytorch import dry_run as pytorch_dry_run
from podling.job import compiles, job
from podling.parallel import automatic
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


class DryRun(Protocol):
    """What `podling fit` gives the runtime in place of the other ranks and the devices."""

    job: job.Job

    def client(self) -> Any: ...
    def watch_steps(self) -> None: ...


def _start(dry_run: DryRun | None) -> Any:
    pytorch.run_backward_on_callers_thread()
    import_hooks.report()
    if dry_run:
        return dry_run.client()
    choice = plugins.choose()
    disk_cache.start()
    diagnostics.follow_variables()
    return choice


def install(dry_run: DryRun | None) -> None:
    start = functools.partial(_start, dry_run)
    _engine.install(start, decompositions.find_decomposition, fallback.warn_of_fallback)
    _engine.on_compile(compiles.observe)
    _engine.seed_all(torch.initial_seed())
    _engine.on_round(steps.run_closures)
    _engine.on_undo(failures.undo)
    # torch.compile would try to trace the hooks, and warn.
    register_optimizer_step_pre_hook(torch._disable_dynamo(failures.before_optimizer_step))
    register_optimizer_step_post_hook(torch._disable_dynamo(failures.after_optimizer_step))
    torch._register_device_module("xla", device_module)
    torch_save.register_device()
    backend.register()
    attention_masks.register()
    kernels.install()
    compiles.warn_once(precision.PrecisionWarning, precision.slow_products)
    diagnostics.install()
    tpu_info.announce_simulation()
    atexit.register(_engine.prepare_exit)
    if dry_run:
        job.use(dry_run.job)
        pytorch_dry_run.apply()
        dry_run.watch_steps()
    else:
        steps.finish_at_exit()
    if variable("PODLING_PLAN"):
        automatic.use_spmd(auto=True)
