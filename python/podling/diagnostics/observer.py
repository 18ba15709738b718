"""Observes a job, for podling_host.explain to analyse."""

import contextlib
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook

from podling import _engine
from podling.diagnostics import input_sampler, recompiles, remedies, timeline
from podling.diagnostics.weights import Weights
from podling.job import compiles, job, stacks
from podling_host.explain.explanation import Explanation


class Observer:
    """It observes from now until `stop`."""

    def __init__(self) -> None:
        self.on_program: Callable[[dict[str, Any]], None] = lambda _program: None
        self.on_step: Callable[[], None] = lambda: None
        self.timeline = timeline.Timeline(needs_lines_of_ops=True)
        self.programs: list[dict[str, Any]] = []
        self._history = recompiles.History(knows_lines=True)
        self._first_passes: list[dict[str, Any]] = []
        self._weights, self._placed = Weights(), list[dict[str, Any]]()
        self._sampler = input_sampler.Sampler()
        self._steps: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._step = 0
        self._undo = contextlib.ExitStack()
        self._undo.callback(self.timeline.close)
        self._undo.callback(self._sampler.stop)
        self._undo.enter_context(register_optimizer_step_post_hook(self._stepped))
        self._undo.enter_context(register_module_parameter_registration_hook(self._weights.note))
        compiles.observers.append(self._compiling)
        self._undo.callback(compiles.observers.remove, self._compiling)

    def stop(self) -> None:
        self._undo.close()

    def _stepped(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        count = self._steps[optimizer] = self._steps.get(optimizer, 0) + 1
        self._step = max(self._step, count)
        if count == 1:
            self._placed += self._weights.of(optimizer)
        if _engine.started():
            self._sampler.follow_this_thread()  # not sooner, since `launch` may fork
            timeline.add("step", str(count), time.time_ns(), _engine.current_stack())
            self.on_step()

    @contextlib.contextmanager
    def _compiling(self, recipe: _engine.Recipe) -> Iterator[None]:
        self._sampler.follow_this_thread()
        new = self._history.add(recipe, self._step)
        change = new.change or recompiles.Change("new", "")
        program = {
            "number": recipe.number,
            "step": self._step,
            "ops": recipe.op_count,
            "cause": recipe.cause,
            "region": recipe.region,
            "cut_at": compiles.line_of(recipe.number),
            "kind": change.kind,
            "change": str(change),
            "is_inherited": change.is_inherited,
            "lines": change.lines,
            "is_users": change.is_users,
            "remedy": remedies.remedy_for(new),
        }
        if new.may_be_first_pass():
            self._first_passes.append(program)
        self.programs.append(program)
        self.on_program(program)
        yield
        program["declines"] = [
            {"op": op, "reason": reason, "lines": recompiles.lines_of(stack)}
            for op, reason, stack in dict.fromkeys(recipe.declines)
        ]

    def export(self) -> dict[str, Any]:
        """As JSON."""
        for program in self._first_passes if self._step else ():
            program |= {"kind": "new", "change": "", "lines": [], "remedy": ""}
        return {
            "rank": job.process().rank,
            "is_cut_short": self.timeline.is_full,
            "programs": self.programs,
            "weights": self._placed,
            "events": [*map(_exported, self.timeline.read())],
            "samples": [sample._asdict() for sample in self._sampler.samples],
        }


def _exported(event: timeline.Event) -> dict[str, Any]:
    frames = _engine.frames(event.stack) if event.kind in ("read", "input") else []
    return {
        **event._asdict(),
        # A slow loader is not the fault of the progress bar that wraps it.
        "lines": stacks.lines(frames)
        if event.kind == "input"
        else recompiles.lines_of(event.stack),
        "in_module": any(code.co_name == "_call_impl" for code, _ in frames),
    }


@contextlib.contextmanager
def explain() -> Iterator[Explanation]:
    """Observe this process's steps. Afterwards, print the result or take its `as_dict()`."""
    observer, explanation = Observer(), Explanation()
    try:
        yield explanation
    finally:
        observer.stop()
        explanation.analyse([observer.export()])
