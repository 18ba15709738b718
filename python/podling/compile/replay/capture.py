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
from podling.compile.replay import learning_rates, views
from podling.compile.replay.arguments import Mutations, Removals, is_same, remove
from podling.compile.replay.cache import ReplayCache
from podling.compile.replay.guards import Guards
from podling.compile.replay.learning_rates import LearningRate
from podling.compile.replay.tracing import Trace
from podling.compile.trees import Tree
from podling.runtime import steps
from podling.runtime.devices import is_wrapper, is_xla

Function = TypeVar("Function", bound=Callable[..., Any])


class CaptureWarning(UserWarning):
    """A captured function keeps running in Python. Its results are right, but no faster."""


def _host_randomness() -> Any:
    numpy: Any = np.random.get_state()
    torch_state = torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch_state


@dataclass(eq=False)
class _Recording:
    arguments: Tree
    guards: Guards
    trace: Trace
    held: list[torch.Tensor]
    # The learning rates that it had, but for those that it is known not to depend on.
    rates: dict[LearningRate, Any]
    replay: _engine.Replay
    results: Tree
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
        self._cache = ReplayCache[_Recording]()
        self._rates: dict[int, LearningRate] = {}
        self._last_trace: Trace | None = None
        self._obstacle = ""
        self._has_warned = False

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if regions.inside():
            return self._function(*args, **kwargs)
        arguments = [args, kwargs] if kwargs else args
        tree, given = Tree.split(arguments)
        self._check(tree, given)
        if found := self._replay(tree, given):
            recording, results = found
            if recording.removals:
                remove(arguments, recording.removals)
            steps.sync()
            return recording.results.fill(results)

        copies = views.Copies(given, self._may_copy(tree, given))
        filled = tree.fill(copies.tensors)
        mutations = Mutations(arguments, filled)
        args, kwargs = filled if kwargs else (filled, {})
        call = functools.partial(self._function, *args, **kwargs)
        try:
            with regions.compile(name=self._name):
                if self._cache.backoff.miss():
                    return self._record(call, tree, copies.tensors, mutations)
                # Even unrecorded, as another form of the optimizer's step would be another program.
                with learning_rates.as_tensors(list(self._rates.values())):
                    results, outputs = _detach(call())
                return results.fill(outputs)
        finally:
            mutations.write_back()
            copies.write_back(self._name)

    def _may_copy(self, tree: Tree, given: list[torch.Tensor]) -> list[int]:
        """The views among the arguments that the function cannot tell from their copies."""
        if not views.any_among(given):
            return []
        for recording in self._cache.recordings:
            is_alike = recording.arguments.equals(tree) and recording.writes.applies_to(given)
            if is_alike and recording.is_guarded and not recording.guards.change():
                return recording.writes.may_copy(given)
        return views.unshared(given, self._guards(tree).tensors)

    def _check(self, tree: Tree, tensors: list[torch.Tensor]) -> None:
        if any(map(is_wrapper, tensors)):
            raise TypeError(
                f"capture: an argument of '{self._name}' is a DTensor or the like, which cannot be "
                "replayed. Use torch_xla.compile."
            )
        if any(x.grad_fn is not None for x in tensors):
            raise ValueError(
                f"capture: an argument of '{self._name}' has a grad_fn, but gradients cannot leave "
                "a captured function. Detach it, or compute it inside."
            )
        if not all(map(is_xla, tensors)) or any(
            isinstance(x, np.ndarray) for x in tree.others.values()
        ):
            raise TypeError(
                f"capture: an argument of '{self._name}' is on the host, where a replay would not "
                'read it again. Pass a tensor, moved with .to("xla") before the call.'
            )

    def _replay(self, tree: Tree, given: list[torch.Tensor]) -> tuple[_Recording, Any] | None:
        now = {rate: rate.refresh() for rate in self._rates.values()}
        obstacles = []

        def attempt(recording: _Recording) -> Any:
            if not recording.arguments.equals(tree):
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
                return results
            return None

        if not (found := self._cache.replay(attempt)) and obstacles:
            self._obstacle = obstacles[0]
        return found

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

    def _reject(self, obstacle: str) -> None:
        self._obstacle = obstacle
        self._cache.recordings = [old for old in self._cache.recordings if old.is_confirmed]

    def _traces(self) -> list[Trace]:
        traces = [*(recording.trace for recording in self._cache.recordings), self._last_trace]
        return [trace for trace in dict.fromkeys(traces) if trace]

    def _guards(self, tree: Tree) -> Guards:
        arguments = (("an argument", x) for x in tree.others.values())
        return Guards([(self._name, self._function), *arguments], self._traces())

    def _prepare_optimizers(self, tree: Tree) -> Guards:
        found = self._guards(tree)
        if sum(map(learning_rates.prepare, found.optimizers)):
            found = self._guards(tree)
        self._rates = {
            id(group): self._rates.get(id(group)) or LearningRate(optimizer, group)
            for optimizer in found.optimizers
            for group in optimizer.param_groups
        }
        return found

    def _record(
        self, call: Callable[[], Any], tree: Tree, tensors: list[torch.Tensor], mutations: Mutations
    ) -> Any:
        guards = self._prepare_optimizers(tree)
        numbers = {rate: rate.refresh() for rate in self._rates.values()}
        held = guards.tensors + [rate.tensor for rate in numbers if rate.tensor is not None]
        randomness, closures = _host_randomness(), steps.queued_closures()
        recorder = _engine.Recorder(tensors + held, True)
        try:
            with learning_rates.as_tensors(list(numbers)):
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
            if (removals := mutations.removals()) is None:
                raise _engine.NotReplayable("changes a list or a dict among its arguments")
            if not all(is_same(rate.refresh(), lr) for rate, lr in numbers.items()):
                raise _engine.NotReplayable("changes a learning rate")
            if _host_randomness() != randomness:
                raise _engine.NotReplayable("draws random numbers on the host")
            if steps.queued_closures() != closures:
                raise _engine.NotReplayable("adds a step closure")
            if not results.is_plain():
                raise _engine.NotReplayable("returns an object that is no tensor or container")
            replay = _finish(recorder, outputs)
            if trace.obstacle:
                raise _engine.NotReplayable(trace.obstacle)
        except _engine.NotReplayable as obstacle:
            self._reject(str(obstacle))
        else:
            if guards.obstacle:
                self._reject(guards.obstacle)
            is_guarded = guards.cover(trace) and not guards.obstacle
            writes = views.Writes(tensors, held, replay.written_inputs())
            recording = _Recording(
                tree, guards, trace, held, numbers, replay, results, removals, writes, is_guarded
            )
            for earlier in self._cache.recordings:
                if recording.confirm(earlier):
                    self._cache.recordings.remove(earlier)
                    break
            self._cache.add(recording)
        if self._cache.backoff.is_exhausted() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"capture: '{self._name}' is not being replayed, because it {self._obstacle}. "
                "Keep that outside the function, and pass what varies as an xla tensor.",
                CaptureWarning,
                stacklevel=4,
            )
        return results.fill(outputs)


def _detach(result: Any) -> tuple[Tree, list[torch.Tensor]]:
    tree, tensors = Tree.split(result)
    return tree, [x if x.grad_fn is None else x.detach() for x in tensors]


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
