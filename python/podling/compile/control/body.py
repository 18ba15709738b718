"""The body of a loop or a branch, traced with its backward pass on tensors that have no values.

It is traced at every call, so its numbers and the tensors that it closes over are never stale.
The engine remembers the ops that it has made of an equal trace.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from podling import _engine
from podling.compile.control.errors import CarryChanged, is_untraceable
from podling.compile.control.indexing import IndexOnDevice
from podling.runtime.devices import is_xla

Operand = Any  # a tensor, or an _engine.Number
Function = Callable[..., Sequence[Tensor]]
Backward = Callable[[list[Operand], list[torch.dtype], torch.device], Sequence[Tensor]]  # as Op.run


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool

    @classmethod
    def of(cls, x: Tensor, first_dim: int = 0) -> "Spec":
        return cls(tuple(x.shape[first_dim:]), x.dtype, x.requires_grad and torch.is_grad_enabled())

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def are_on_device(tensors: Iterable[Tensor]) -> bool:
    """False for those that Dynamo, AOTAutograd or vmap trace with."""
    if torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    return all(is_xla(x) and not torch._C._dispatch_keys(x).has("Python") for x in tensors)


def begin_forward_pass() -> None:
    """A step ends where autograd records the next one's first op, and it records none of these."""
    if _engine.Tracer.innermost() is None:
        _engine.begin_step()


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Autocast's cache, and a checkpoint around the loop, would keep the body's tensors."""
    had_cache = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        if torch._C._autograd._top_saved_tensors_default_hooks(True):
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x):
                yield
        else:
            yield
    finally:
        torch.set_autocast_cache_enabled(had_cache)


class Body:
    """Its integers name values of the trace. The first `carried` arguments always have gradients,
    if they require them."""

    def __init__(
        self, function: Function, specs: Sequence[Spec], device: torch.device, carried: int = 0
    ) -> None:
        def trace(mode: Callable[[_engine.Tracer], Any]) -> Any:
            def run(tracer: _engine.Tracer) -> None:
                with mode(tracer):
                    leaves, outputs = self._trace_forward(tracer, function, specs)
                self._trace_backward(tracer, leaves, outputs, carried)

            with _isolated():
                return _engine.trace(device, run)

        try:
            traced = trace(contextlib.nullcontext)
        except RuntimeError as error:
            if not is_untraceable(error):
                raise
            traced = None
        self._trace: _engine.Body
        self.constants: dict[int, Operand]
        # Only at need, as the mode slows every call and Dynamo cannot trace it.
        self._trace, self.constants = traced or trace(IndexOnDevice)
        self.device = device
        if self.gradients:
            begin_forward_pass()

    def _trace_forward(
        self, tracer: _engine.Tracer, function: Function, specs: Sequence[Spec]
    ) -> tuple[list[Tensor], list[Tensor]]:
        made = [tracer.argument(spec.shape, spec.dtype) for spec in specs]
        leaves = [
            x.requires_grad_(it.requires_grad) for (x, _), it in zip(made, specs, strict=True)
        ]
        # A copy costs nothing, and unlike a leaf may be written to.
        given = [x.clone() if x.requires_grad else x for x in leaves]
        outputs = [x.clone() if x.requires_grad else x for x in function(*given)]
        self.arguments = [ref for _, ref in made]
        self.results = [tracer.result(x) for x in outputs]
        self.specs = [Spec.of(x) for x in outputs]
        # By position: what it has left in those of its arguments that it has written to.
        self.changed = {
            i: now
            for i, x in enumerate(given)
            if x.numel() and not x.requires_grad and (now := tracer.result(x)) != self.arguments[i]
        }
        writes, self._draws = tracer.writes(), tracer.draws()
        self._written = [tensor for tensor, _, _ in writes]
        # What passes from round to round unseen: tensors from outside, then the random state.
        self.hidden = {it[1]: it[2] for it in [*writes, *filter(None, [self._draws])]}
        self._boundary = self._end = tracer.size()
        return leaves, outputs

    def _trace_backward(
        self, tracer: _engine.Tracer, leaves: list[Tensor], outputs: list[Tensor], carried: int
    ) -> None:
        # They stand for what it closes over and requires a gradient, and follow the arguments.
        self.sources: list[Tensor] = []
        self.cotangents: dict[int, int] = {}  # by the position of a result
        self.gradients: dict[int, int] = {}  # by that of an argument or a source
        ends = [i for i, spec in enumerate(self.specs) if spec.requires_grad]
        if not ends:
            return
        outer, self.sources = tracer.cut_edges([outputs[i] for i in ends], leaves)
        starts = {i: x for i, x in enumerate(leaves + outer) if x.requires_grad}
        incoming = {}
        for i in sorted({*ends, *(i for i in starts if i < carried)}):
            incoming[i], self.cotangents[i] = tracer.argument(outputs[i].shape, outputs[i].dtype)
        with torch.autocast("xla", enabled=False):
            found = torch.autograd.grad(
                [outputs[i] for i in ends],
                list(starts.values()),
                [incoming[i] for i in ends],
                allow_unused=True,
            )
        for (i, x), gradient in zip(starts.items(), found, strict=True):
            if gradient is not None or i < carried:
                self.gradients[i] = tracer.result(
                    torch.zeros_like(x) if gradient is None else gradient
                )
        self._end = tracer.size()

    def _ops(self, backward: bool) -> tuple[int, int]:
        return (self._boundary, self._end) if backward else (0, self._boundary)

    def operands(
        self, results: Sequence[int], backward: bool = False, recompute: bool = False
    ) -> list[int]:
        """What a pass needs for these results. For the backward pass that includes residuals:
        values of the forward pass, which are not negative."""
        return self._trace.operands(results, self._ops(backward), recompute)

    def extract(
        self, operands: Sequence[int], results: Sequence[int], backward: bool = False
    ) -> _engine.Op:
        return self._trace.extract(operands, results, self._ops(backward))

    def values(self, arguments: Sequence[Tensor], rounds: int | None = 1) -> dict[int, Operand]:
        """Of all inputs but the cotangents. It draws as so many rounds in Python would."""
        values = self.constants | dict(zip(self.arguments, arguments, strict=True))
        if self._draws:
            count, state, _ = self._draws
            if rounds is None:  # so it takes a stream of its own
                values[state] = torch.randint(1 << 32, (3,), device=self.device)
            else:
                values[state] = _engine.random_state(count * rounds, self.device)
        return values

    def write_back(self, hidden: Sequence[Tensor], condition: Tensor | None = None) -> None:
        for tensor, value in zip(self._written, hidden, strict=False):
            tensor.copy_(value if condition is None else torch.where(condition, value, tensor))


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, parts: tuple[list[Tensor], list[Operand], Backward], *inputs: Tensor
    ) -> Any:
        results, saved, ctx.pull_back = parts
        ctx.dtypes, ctx.device = [x.dtype for x in inputs], results[0].device
        ctx.numbers = {i: it for i, it in enumerate(saved) if not torch.is_tensor(it)}
        # Copies share the values, and let the tensors be written to before the backward pass.
        ctx.save_for_backward(*(it.clone() if torch.is_tensor(it) else None for it in saved))
        return tuple(results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> Any:
        saved = [ctx.numbers.get(i, it) for i, it in enumerate(ctx.saved_tensors)]
        return None, *ctx.pull_back([*incoming, *saved], ctx.dtypes, ctx.device)


def attach(
    results: list[Tensor],
    positions: Iterable[int],
    inputs: Sequence[Tensor],
    saved: list[Operand],
    backward: Backward,
) -> None:
    """Makes some of `results` follow from `inputs` for autograd. `backward` gets their gradients,
    then `saved`. It must hold no tensor, which would outlive the backward pass."""
    chosen = list(positions)
    attached = _Attached.apply(([results[i] for i in chosen], saved, backward), *inputs)
    for i, x in zip(chosen, attached, strict=True):
        results[i] = x


class _NeedsGradients(Exception):
    pass


def trace_loop(
    name: str, function: Function, carry: Sequence[Tensor], rows: list[Spec], device: torch.device
) -> Body:
    """`function` takes the carry and the rows, and its results begin with the next carry."""
    specs = [Spec.of(x) for x in carry]

    def checked(*arguments: Tensor) -> Sequence[Tensor]:
        outputs = function(*arguments)
        pairs = list(zip(specs, map(Spec.of, outputs), strict=False))
        if changed := [(old, new) for old, new in pairs if old[:2] != new[:2]]:
            raise CarryChanged(
                f"{name}: a tensor of the carry goes in as {changed[0][0]} and comes out as "
                f"{changed[0][1]}. It must keep its shape and its dtype.",
                all(old.shape == new.shape for old, new in changed),
            )
        # As with a state that starts as zeros: gradients pass through it from round to round.
        if any(new.requires_grad > old.requires_grad for old, new in pairs):
            specs[:] = [max(old, new, key=lambda it: it.requires_grad) for old, new in pairs]
            raise _NeedsGradients
        return outputs

    while True:
        with contextlib.suppress(_NeedsGradients):
            return Body(checked, specs + rows, device, len(specs))
