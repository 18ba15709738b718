"""Runs a list of blocks as one loop, though the model's own code calls them one by one.

A block gives a tensor that stands for its result. Passed on to the next block with equal arguments,
that makes the run longer. Any other use of it computes the run, and fills it in.
"""

import contextlib
import functools
import random
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_leaves

from podling.compile.control.body import Body, Spec, are_on_device
from podling.compile.control.errors import SCAN_EACH_RUN, CannotStack, CarryChanged, is_untraceable
from podling.compile.control.layers import scan_layers
from podling.compile.replay.arguments import is_same
from podling.compile.replay.guards import PLAIN
from podling.compile.trees import Tree

# Computes a block: in a loop's body if the last argument is true.
Call = Callable[[nn.Module, Any, Any, bool], Any]

# Each hears why some blocks do not run as a loop.
observers: list[Callable[[str], None]] = [warnings.warn]


class _NoLoop(Exception):
    """Its text is the reason."""


class _Deferred(Tensor):
    _run: "_Run"

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        for it in tree_leaves((args, kwargs)):
            if type(it) is cls:
                it._run.compute()
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs or {})


class _Unknown(torch.autograd.Function):
    """A Function takes its inputs' edges without asking them, and would lose the gradient."""

    @staticmethod
    def forward(ctx: Any, _leaf: Tensor, spec: Spec, device: torch.device) -> Tensor:
        return torch.empty(spec.shape, dtype=spec.dtype, device=device)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "parallelize: a block's result goes straight into an autograd.Function, which a loop "
            'cannot follow. Take "loop" out of the plan.'
        )


@contextlib.contextmanager
def _refusing_side_effects(block: nn.Module) -> Iterator[None]:
    """The body's Python runs once for all blocks, so it must leave the first as it is."""
    if any(it._forward_hooks or it._forward_pre_hooks for it in [*block.modules()][1:]):
        raise _NoLoop("a module inside them has a hook")
    before = [dict(vars(it)) for it in block.modules()]
    kinds = (list, dict, set)
    held = [(key, it, it.copy()) for own in before for key, it in own.items() if type(it) in kinds]
    changed: list[str] = []
    try:
        yield
    finally:
        for module, own in zip(block.modules(), before, strict=False):
            if keys := [key for key, it in vars(module).items() if own.get(key, own) is not it]:
                vars(module).clear()
                vars(module).update(own)
                changed += keys
        for key, it, copy in held:
            if len(it) != len(copy):
                it.clear()
                (it.extend if type(it) is list else it.update)(copy)
                changed.append(key)
    if changed:
        raise _NoLoop(f"they change their attribute `{changed[0]}`")


@contextlib.contextmanager
def _refusing_draws_on_host() -> Iterator[None]:
    """All blocks would get the same numbers, and so be skipped together by a layer drop."""
    pythons, torchs = random.getstate(), torch.get_rng_state()
    try:
        yield
    finally:
        has_drawn = pythons != random.getstate() or not torchs.equal(torch.get_rng_state())
        random.setstate(pythons)
        torch.set_rng_state(torchs)
    if has_drawn:
        raise _NoLoop("they draw random numbers on the host")


def _is_fixed(argument: Any) -> bool:
    if type(argument) is tuple:
        return all(map(_is_fixed, argument))
    return isinstance(argument, (Tensor, *PLAIN))


class _Run:
    """Blocks that have been called in turn, and not yet computed."""

    def __init__(self, loop: "Loop", first: nn.Module, hidden: Tensor, setting: Any) -> None:
        self._loop, self._hidden, self._setting = loop, hidden, setting
        self._rest, self._kwargs, self._recomputes, self._autocast = setting
        self._blocks: list[nn.Module] = []
        self._results: list[weakref.ref[Tensor]] = []
        self._versions = self._versions_now()
        self._probe(first)

    def _versions_now(self) -> list[int]:
        leaves = tree_leaves((self._hidden, self._setting))
        return [it._version for it in leaves if isinstance(it, Tensor)]

    def _probe(self, block: nn.Module) -> None:
        """Learns what the block gives, from tensors that have no values."""

        def traced(hidden: Tensor) -> list[Tensor]:
            with _refusing_side_effects(block), _refusing_draws_on_host():
                given = self._loop.call(block, (hidden, *self._rest), self._kwargs, True)
            self._tree, tensors = Tree.split(given)
            if len(tensors) != 1 or not self._tree.is_plain():
                raise _NoLoop("they give more than one tensor")
            self._spec = Spec.of(tensors[0])
            return []

        Body(traced, [Spec.of(self._hidden)], self._hidden.device)
        if self._spec.shape != self._hidden.shape:
            raise _NoLoop("they change the shape of their input")

    def goes_on_with(self, hidden: Tensor, setting: Any) -> bool:
        (ours, form), (theirs, its_form) = map(tree_flatten, (self._setting, setting))
        is_next = self._results[-1]() is hidden
        return is_next and form == its_form and all(map(is_same, ours, theirs))

    def add(self, block: nn.Module) -> Any:
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        result = _Unknown.apply(leaf, self._spec, self._hidden.device)
        result.__class__, result._run = _Deferred, self
        self._blocks.append(block)
        self._results.append(weakref.ref(result))
        return self._tree.fill([result])

    def _step(self, block: nn.Module, hidden: Tensor, in_loop: bool = False) -> Tensor:
        given = self._loop.call(block, (hidden, *self._rest), self._kwargs, in_loop)
        return self._tree.tensors_of(given, "parallelize: the blocks give different things")[0]

    def _through(self, blocks: list[nn.Module], hidden: Tensor) -> Tensor:
        if len(blocks) > 2:
            try:
                step = functools.partial(self._step, in_loop=True)
                return scan_layers(blocks, hidden, self._recomputes, step)
            except (CannotStack, CarryChanged) as error:
                self._loop.report(str(error).removesuffix(SCAN_EACH_RUN).rstrip(". "))
        for block in blocks:
            hidden = self._step(block, hidden)
        return hidden

    def compute(self) -> None:
        self._loop.open = None
        # A result that the model still holds ends a loop, as nothing else could give it.
        held = {i: it for i, ref in enumerate(self._results, 1) if (it := ref()) is not None}
        for result in held.values():
            result.__class__ = Tensor
            del result._run  # type: ignore[attr-defined]
        if self._versions != self._versions_now():
            raise RuntimeError(
                "parallelize: the model writes to a block's argument before it uses the block's "
                'result, which a loop cannot follow. Take "loop" out of the plan.'
            )
        if len(held) > 1 or len(self._blocks) == 1:
            self._loop.report("the model uses what comes between them, or varies their arguments")
        hidden, start = self._hidden, 0
        with torch.enable_grad(), torch.autocast("xla", *self._autocast):
            for end, result in held.items():
                hidden, start = self._through(self._blocks[start:end], hidden), end
                hidden = result.detach_().copy_(hidden)


class Loop:
    """For the blocks of the list with this name."""

    def __init__(self, name: str, call: Call) -> None:
        self.call, self._name = call, name
        self.open: _Run | None = None
        self._reasons: set[str] = set()

    def report(self, reason: str) -> None:
        if reason not in self._reasons:
            self._reasons.add(reason)
            for observer in observers:
                observer(f"The blocks of {self._name} do not run as one loop: {reason}.")

    def finish(self, *_: Any) -> None:
        """Also a forward hook of the module that calls the blocks."""
        if self.open:
            self.open.compute()

    def defer(self, block: nn.Module, args: Any, kwargs: Any, recomputes: bool) -> Any:
        """What stands for the block's result, or None if it must be computed now."""
        try:
            if not args or not isinstance(args[0], Tensor):
                raise _NoLoop("their first argument by position is no tensor")
            if torch._C._autograd._top_saved_tensors_default_hooks(True):
                raise _NoLoop("the model checkpoints them itself")
            if wrong := [it for it in (*args, *kwargs.values()) if not _is_fixed(it)]:
                raise _NoLoop(f"they take a {type(wrong[0]).__name__}, which they might change")
            autocast = torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla")
            setting = args[1:], kwargs, recomputes, autocast
            if not (self.open and self.open.goes_on_with(args[0], setting)):
                self.finish()
                if not are_on_device(args[:1]):
                    return None
                self.open = _Run(self, block, args[0], setting)
            return self.open.add(block)
        except _NoLoop as reason:
            self.report(str(reason))
        except RuntimeError as error:
            if not is_untraceable(error):
                raise
            self.report(str(error).partition("\n")[0].rstrip("."))
        return None
