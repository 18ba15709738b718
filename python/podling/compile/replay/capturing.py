"""`podling.capture`: a whole step, recorded until two calls agree and replayed from then on."""

import functools
import gc
import random
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch

from podling import _engine
from podling.compile import regions
from podling.compile.replay import rates, views
from podling.compile.replay.arguments import Edits, Removals, Shape, is_same, remove, split
from podling.compile.replay.backoff import Patience
from podling.compile.replay.guards import PLAIN, Guards
from podling.compile.replay.tracing import Trace
from podling.runtime import steps
from podling.runtime.devices import is_xla

Function = TypeVar("Function", bound=Callable[..., Any])

_MOST_RECORDINGS = 16


class CaptureWarning(UserWarning):
    """A captured function keeps running in Python. Its results are right, but no faster."""


def _host_randomness() -> Any:
    numpy: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch_state


@dataclass(eq=False)
class _Recording:
    arguments: Shape
    guards: Guards
    trace: Trace
    held: list[torch.Tensor]
    # The learning rates that it had, but for those that it is known not to depend on.
    rates: dict[rates.Rate, Any]
    replay: _engine.Replay
    results: Shape
    removals: Removals
    writes: views.Writes
    # Guards come from the traces of earlier calls, and so may lack what this one was first to do.
    is_guarded: bool
    is_confirmed: bool = False

    def confirm(self, earlier: "_Recording") -> bool:
        if not (self.is_guarded and earlier.arguments.equals(self.arguments)):
            return False
        if not (self.results.equals(earlier.results) and self.replay.repeats(earlier.replay)):
            return False
        self.is_confirmed = True
        self.rates = {
            rate: number
            for rate, number in self.rates.items()
            if rate.tensor is None
            or self.trace.reads_rate
            or is_xla(number)
            or (rate in earlier.rates and is_same(number, earlier.rates[rate]))
        }
        return True


class _Capture(threading.local):
    """Threads that are replicas each have their own tensors, and so their own recordings."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._name = getattr(function, "__name__", type(function).__name__)
        self._recordings: list[_Recording] = []  # the last used comes first
        self._rates: dict[int, rates.Rate] = {}
        self._patience = Patience()
        self._last_trace: Trace | None = None
        self._obstacle = ""
        self._has_warned = False

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if regions.inside():
            return self._function(*args, **kwargs)
        arguments = [args, kwargs] if kwargs else args
        shape, given = split(arguments)
        self._check(shape, given)
        recording, results = self._replay(shape, given)
        if recording:
            self._patience.hit()
            if recording.removals:
                remove(arguments, recording.removals)
            steps.sync()
            return recording.results.fill(results)

        copies = views.Copies(given, self._may_copy(shape, given))
        filled = shape.fill(copies.tensors)
        edits = Edits(arguments, filled)
        call = functools.partial(self._function, *filled)
        if kwargs:
            call = functools.partial(self._function, *filled[0], **filled[1])
        try:
            with regions.compile(name=self._name):
                return self._run(call, shape, copies.tensors, edits)
        finally:
            edits.pass_on()
            copies.write_back(self._name)

    def _may_copy(self, shape: Shape, given: list[torch.Tensor]) -> list[int]:
        """The views among the arguments that the function cannot tell from their copies."""
        if not views.any_among(given):
            return []
        for recording in self._recordings:
            is_alike = recording.arguments.equals(shape) and recording.writes.applies_to(given)
            if is_alike and recording.is_guarded and not recording.guards.change():
                return recording.writes.may_copy(given)
        return views.unshared(given, self._guards(shape).tensors)

    def _check(self, shape: Shape, tensors: list[torch.Tensor]) -> None:
        if any(x.grad_fn is not None for x in tensors):
            raise ValueError(
                f"capture: an argument of '{self._name}' has a grad_fn, but gradients cannot leave "
                "a captured function. Detach it, or compute it inside."
            )
        if not all(map(is_xla, tensors)) or any(isinstance(x, np.ndarray) for x in shape.leaves):
            raise TypeError(
                f"capture: an argument of '{self._name}' is on the host, where a replay would not "
                'read it again. Pass a tensor, moved with .to("xla") before the call.'
            )

    def _replay(self, shape: Shape, given: list[torch.Tensor]) -> tuple[_Recording | None, Any]:
        now = {rate: rate.refresh() for rate in self._rates.values()}
        obstacles = []
        for recording in self._recordings:
            if not recording.arguments.equals(shape):
                obstacles.append("gets other numbers or objects as arguments at each call")
            elif changed := recording.guards.change():
                obstacles.append(f"depends on `{changed}`, which changes between calls")
            elif not recording.is_confirmed:
                obstacles.append("does something else at each call, or with other numbers")
            elif not all(is_same(now.get(rate), lr) for rate, lr in recording.rates.items()):
                obstacles.append("depends on a learning rate, which changes between calls")
            elif (results := self._try(recording, given)) is None:
                obstacles.append("gets tensors of another shape or layout at each call")
            else:
                self._remember(recording)
                return recording, results
        self._obstacle = obstacles[0] if obstacles else self._obstacle
        return None, None

    def _try(self, recording: _Recording, given: list[torch.Tensor]) -> Any:
        if not views.any_among(given):
            _engine.sync()
            return recording.replay.run(given + recording.held)
        if not recording.writes.applies_to(given):
            return None
        copies = views.Copies(given, recording.writes.may_copy(given))
        _engine.sync()
        results = recording.replay.run(copies.tensors + recording.held)
        copies.write_back(self._name)
        return results

    def _remember(self, recording: _Recording) -> None:
        others = [other for other in self._recordings if other is not recording]
        self._recordings = [recording, *others[: _MOST_RECORDINGS - 1]]

    def _run(
        self, call: Callable[[], Any], shape: Shape, tensors: list[torch.Tensor], edits: Edits
    ) -> Any:
        # Even unrecorded, since another form of the optimizer's step would be another program.
        if not self._patience.miss():
            with rates.as_tensors(list(self._rates.values())):
                results, outputs = _detach(call())
            return results.fill(outputs)
        result = self._record(call, shape, tensors, edits)
        if self._patience.has_run_out() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"capture: '{self._name}' is not being replayed, because it {self._obstacle}. "
                "Keep that outside the function, and pass what varies as an xla tensor.",
                CaptureWarning,
                stacklevel=4,
            )
        return result

    def _give_up(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._recordings = [old for old in self._recordings if old.is_confirmed]

    def _traces(self) -> list[Trace]:
        traces = [*(recording.trace for recording in self._recordings), self._last_trace]
        return [trace for trace in dict.fromkeys(traces) if trace]

    def _guards(self, shape: Shape) -> Guards:
        arguments = (("an argument", x) for x in shape.leaves if x is not ...)
        return Guards([(self._name, self._function), *arguments], self._traces())

    def _survey(self, shape: Shape) -> Guards:
        found = self._guards(shape)
        if sum(map(rates.prepare, found.optimizers)):
            found = self._guards(shape)
        self._rates = {
            id(group): self._rates.get(id(group)) or rates.Rate(optimizer, group)
            for optimizer in found.optimizers
            for group in optimizer.param_groups
        }
        return found

    def _record(
        self, call: Callable[[], Any], shape: Shape, tensors: list[torch.Tensor], edits: Edits
    ) -> Any:
        guards = self._survey(shape)
        numbers = {rate: rate.refresh() for rate in self._rates.values()}
        held = guards.tensors + [rate.tensor for rate in numbers if rate.tensor is not None]
        randomness, closures = _host_randomness(), steps.queued_closures()
        recorder = _engine.Recorder(tensors + held, True)
        try:
            with rates.as_tensors(list(numbers)):
                tracer = _engine.CallTracer("torch._dynamo.symbolic_convert")
                try:
                    result = call()
                finally:
                    tracer.stop()
                results, outputs = _detach(result)
                del result
        finally:
            recorder.stop()
        trace = Trace(tracer, self._traces())
        if not trace.obstacle:  # as after an import or a compile, which later calls do not repeat
            self._last_trace = trace

        try:
            if changed := guards.change():
                raise _engine.NotReplayable(f"changes `{changed}`")
            if (removals := edits.removals()) is None:
                raise _engine.NotReplayable("changes a list or a dict among its arguments")
            if not all(is_same(rate.refresh(), lr) for rate, lr in numbers.items()):
                raise _engine.NotReplayable("changes a learning rate")
            if _host_randomness() != randomness:
                raise _engine.NotReplayable("draws random numbers on the host")
            if steps.queued_closures() != closures:
                raise _engine.NotReplayable("adds a step closure")
            if not all(leaf is ... or isinstance(leaf, PLAIN) for leaf in results.leaves):
                raise _engine.NotReplayable("returns an object that is no tensor or container")
            replay = _finish(recorder, outputs)
            if trace.obstacle:
                raise _engine.NotReplayable(trace.obstacle)
        except _engine.NotReplayable as obstacle:
            self._give_up(str(obstacle))
        else:
            if guards.obstacle:
                self._give_up(guards.obstacle)
            is_guarded = guards.cover(trace) and not guards.obstacle
            writes = views.Writes(tensors, held, replay.written_inputs())
            recording = _Recording(
                shape, guards, trace, held, numbers, replay, results, removals, writes, is_guarded
            )
            for earlier in self._recordings:
                if recording.confirm(earlier):
                    self._recordings.remove(earlier)
                    break
            self._remember(recording)
        return results.fill(outputs)


def _detach(result: Any) -> tuple[Shape, list[torch.Tensor]]:
    shape, tensors = split(result)
    return shape, [x if x.grad_fn is None else x.detach() for x in tensors]


def _finish(recorder: _engine.Recorder, outputs: list[torch.Tensor]) -> _engine.Replay:
    try:
        return recorder.finish(outputs)
    except _engine.NotReplayable:
        gc.collect(1)  # a cycle may hold a tensor that nothing can reach
        return recorder.finish(outputs)


def capture(step_fn: Function) -> Function:
    """Run each call as one step, and once two have done the same, replay it without Python.

    It takes and returns xla tensors, in any tuples, lists and dicts, and may run a backward pass
    and an optimizer. docs/guide/compile.md says what is checked before a replay.
    """
    if not callable(step_fn):
        raise TypeError(f"capture: expected a function, but got {type(step_fn).__name__}.")
    state = _Capture(step_fn)

    @functools.wraps(step_fn, updated=())
    def captured(*args: Any, **kwargs: Any) -> Any:
        return state(args, kwargs)

    return cast(Function, captured)
