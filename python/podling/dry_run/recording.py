"""The dry run inside the script's process: it watches the first steps, and then ends it."""

import atexit
import collections
import contextlib
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from podling import _engine
from podling.distributed import exchange
from podling.dry_run import outputs, probe
from podling.dry_run.client import Client
from podling.dry_run.job import DryRunJob
from podling.dry_run.journal import Journal
from podling.job import compiles, job, stacks
from podling.parallel import looping, parallelize
from podling.runtime.devices import is_xla
from podling.runtime.parameter_names import named_parameters

# The first step creates the optimizer's state, and the second is usually like all that follow.
_MOST_STEPS = 6
# In one step, by libraries that would copy a whole model to this host.
_MOST_SAVED_BYTES = 1 << 30


def _parameter_names() -> list[tuple[tuple[int, ...], str]]:
    """For each shape, the first parameter that has it in the largest model."""
    names: dict[tuple[int, ...], str] = {}
    for name, parameter in named_parameters():
        names.setdefault(tuple(parameter.shape), name)
    return list(names.items())


def _saver_on_stack() -> str | None:
    outermost = None
    for code, _ in stacks.walk(sys._getframe(2)):
        # Replicas exchange values with torch.save.
        if code is exchange.mesh_reduce.__code__:
            return None
        if "save" in code.co_name.lower().split("_"):
            outermost = code.co_name
    return outermost


class Recording:
    def __init__(self, folder: str) -> None:
        self._journal = Journal(folder)
        self._lock = threading.Lock()
        self._client: Client | None = None
        self._steps_of: collections.Counter[int] = collections.Counter()
        self._compile_count = 0
        self._reads: set[str] = set()
        self._saved_bytes = 0
        self._pid = os.getpid()
        self.job: job.Job = DryRunJob(self._journal)

    def watch_steps(self) -> None:
        register_optimizer_step_post_hook(self._after_step)
        if self._journal.settings.probes:
            parallelize.observers.append(functools.partial(probe.watch, self._journal))
        looping.observers.append(lambda text: self._journal.add("no loop", text=text))
        # The first observer is the last to be left, so by then the program has been saved.
        compiles.observers.insert(0, self._ending_after_compile)

    def client(self) -> Client:
        if job.process().rank > 0:  # torchrun has started one process for each replica
            self._journal.wait_to_be_killed()
        with self._lock:
            if self._client is None:
                outputs.divert(self._journal)
                _engine.set_mode(job.mode())
                self._client, self._pid = Client(self._journal, self._on_unknown_read), os.getpid()
                atexit.register(self._at_exit)
        return self._client

    @contextlib.contextmanager
    def _ending_after_compile(self, _recipe: _engine.Recipe) -> Iterator[None]:
        try:
            yield
        finally:
            if self._client:
                self._client.programs.end_if_due()

    def _on_unknown_read(self, nbytes: int) -> None:
        if saver := _saver_on_stack():
            self._saved_bytes += nbytes
            if self._saved_bytes > _MOST_SAVED_BYTES:
                if self._client and os.getpid() == self._pid:
                    self._client.programs.finish()
                self._journal.end("saves", f"{saver}(), from {stacks.line()}")
        elif (where := stacks.line()) not in self._reads:
            self._reads.add(where)
            self._journal.add("read", where=where)

    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        parameters = (it for group in optimizer.param_groups for it in group["params"])
        if self._client is None or not any(map(is_xla, parameters)):
            return
        step = self._steps_of[id(optimizer)] + 1
        is_new = step > max(self._steps_of.values(), default=0)
        self._steps_of[id(optimizer)] = step
        if not is_new:
            return
        _engine.wait()
        self._saved_bytes = 0
        if step == 1:
            self._journal.add("names", names=_parameter_names())
        # This step is still on the tape. The programs since the last call were the one before.
        self._journal.add("step")
        self._client.programs.steps = step
        if step > 2 and self._compile_count == self._client.programs.count:
            self._journal.end("steady")
        if step > _MOST_STEPS:
            self._journal.end("unsteady")
        self._compile_count = self._client.programs.count

    def _at_exit(self) -> None:
        if self._client and os.getpid() == self._pid and not hasattr(sys, "last_value"):
            _engine.sync()
            _engine.wait()
            self._client.programs.finish()
