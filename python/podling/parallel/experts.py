"""Has each device run a mixture's experts on its own share of the tokens.

Left to itself, the model would sort all tokens of the batch, which no device could do alone. Along
the `expert` axis the tokens are gathered instead of the weights. Each device picks those that are
for its experts, and the results are summed and scattered back. No token is dropped.
"""

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from podling.compile.control.while_loop import while_loop
from podling.parallel.layout import Layout
from podling.runtime.devices import is_xla
from podling.spmd.manual_sharding import to_global, to_local
from podling.spmd.sharding import mark_both_ways

# Of a device's even share of the rows: how many it computes at once, and in each further round.
_FIRST_ROWS, _LATER_ROWS = 9 / 8, 1 / 4

# Takes the first row and the number of rows, then the operands. Gives each row's token and result.
Rows = Callable[..., tuple[Tensor, Tensor]]


def _autocast_now() -> torch.autocast:
    return torch.autocast("xla", torch.get_autocast_dtype("xla"), torch.is_autocast_enabled("xla"))


class _Overflow(torch.autograd.Function):
    """Adds the rows from `first` to `count`, in as many rounds as they need. They are independent,
    so the backward pass takes as many, and nothing is kept for it."""

    @staticmethod
    def forward(
        ctx: Any, rows: Rows, first: int, size: int, count: Tensor, total: Tensor, *operands: Tensor
    ) -> Tensor:
        ctx.save_for_backward(count, *operands)
        ctx.rows, ctx.first, ctx.size, ctx.autocast = rows, first, size, _autocast_now()

        def add(start: Tensor, total: Tensor) -> list[Tensor]:
            return [start + size, total.index_add(0, *rows(start, size, *operands))]

        carry = [torch.full_like(count, first), total]
        return while_loop(lambda start, _: start < count, add, carry)[1]

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> Any:
        count, *operands = ctx.saved_tensors
        needed = ctx.needs_input_grad[-len(operands) :]

        def add(start: Tensor, *sums: Tensor) -> list[Tensor]:
            own = [x.detach().requires_grad_(it) for x, it in zip(operands, needed, strict=True)]
            with torch.enable_grad(), ctx.autocast:
                tokens, results = ctx.rows(start, ctx.size, *own)
            wanted = [x for x in own if x.requires_grad]
            gradients = torch.autograd.grad(results, wanted, incoming[tokens])
            return [start + ctx.size, *map(torch.add, sums, gradients)]

        zeros = [torch.zeros_like(x) for x, it in zip(operands, needed, strict=True) if it]
        carry = [torch.full_like(count, ctx.first), *zeros]
        sums = iter(while_loop(lambda start, *_: start < count, add, carry)[1:])
        return None, None, None, None, incoming, *(next(sums) if it else None for it in needed)


def _stacked_weights(experts: nn.Module) -> dict[str, Tensor]:
    """Empty unless it holds nothing but weights for each expert. PEFT parametrizes them."""
    names = [name for name, _ in experts.named_parameters(recurse=False)]
    names += getattr(experts, "parametrizations", ())
    children = [it for name, it in experts.named_children() if name != "parametrizations"]
    if [*experts.buffers(recurse=False)] or any(it.state_dict() for it in children):
        return {}
    weights = {name: getattr(experts, name) for name in names}
    return weights if {len(it) for it in weights.values()} == {experts.num_experts} else {}


@dataclass(eq=False)
class _Forward:
    """Takes the place of the `forward` of Transformers' experts."""

    experts: nn.Module
    layout: Layout

    def __post_init__(self) -> None:
        self._plain = self.experts.forward
        self.__signature__ = inspect.signature(self._plain)

    def _with_weights(self, names: list[str], *arguments: Tensor) -> Tensor:
        """The experts' own code, for the three arguments of theirs and then these weights."""
        own: Any = object.__new__(type_before_parametrizations(self.experts))
        weights = arguments[3:]
        vars(own).update(vars(self.experts), num_experts=len(weights[0]))
        vars(own).update(zip(names, weights, strict=True))
        result: Tensor = type(own).forward(own, *arguments[:3])
        return result

    def _own_experts(self, compute: Callable[..., Tensor], *operands: Tensor) -> Tensor:
        """What this device's experts add for the tokens of all devices along the axis."""
        hidden, ids, scores, *weights = operands
        devices, held, choices = self.layout.sizes["expert"], len(weights[0]), ids.size(1)
        numbers = torch.arange(devices, device=ids.device)
        ids = ids.flatten() - held * to_local(numbers, self.layout.mesh, ("expert",))
        is_own = (ids >= 0) & (ids < held)
        order, count = torch.argsort(~is_own, stable=True), is_own.sum()

        def rows(
            start: Tensor | int, size: int, hidden: Tensor, scores: Tensor, *weights: Tensor
        ) -> tuple[Tensor, Tensor]:
            places = torch.arange(size, device=ids.device) + start
            chosen, is_real = order[places.clamp(max=len(order) - 1)], (places < count)[:, None]
            # Padding is spread over the experts, and has a score of zero.
            picked = ids[chosen, None].where(is_real, places[:, None] % held)
            tokens, scored = chosen // choices, scores.flatten()[chosen, None].where(is_real, 0)
            return tokens, compute(hidden[tokens].where(is_real, 0), picked, scored, *weights)

        share = len(order) / devices
        first, later = (math.ceil(share * it / 8) * 8 for it in (_FIRST_ROWS, _LATER_ROWS))
        total = torch.zeros_like(hidden).index_add(0, *rows(0, first, hidden, scores, *weights))
        if first < len(order):
            total = _Overflow.apply(rows, first, later, count, total, hidden, scores, *weights)
        return total

    def _is_worth_it(self, hidden: Tensor, ids: Tensor) -> bool:
        """In decoding, all tokens are smaller than the weights that a device would gather."""
        if self.layout.sizes["expert"] > 1 or torch.is_grad_enabled():
            return True
        return ids.numel() * hidden.size(1) > sum(map(Tensor.numel, self.experts.parameters()))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        given = [*self.__signature__.bind(*args, **kwargs).arguments.values()]
        implementation = getattr(self.experts.config, "_experts_implementation", None)
        if (
            torch.compiler.is_compiling()
            or implementation not in ("auto", "grouped_mm", "batched_mm")
            or [is_xla(it) and it.dim() == 2 and it.numel() > 0 for it in given] != [True] * 3
            or not self._is_worth_it(*given[:2])
            or not (named := _stacked_weights(self.experts))
        ):
            return self._plain(*args, **kwargs)

        def narrow(x: Tensor) -> Tensor:  # before it is sent
            narrows = torch.is_autocast_enabled("xla") and x.dtype == torch.float32
            return x.to(torch.get_autocast_dtype("xla")) if narrows else x

        hidden, ids, scores = given
        mesh, (outer, across, inner) = self.layout.mesh, self.layout.of_tokens(len(hidden))
        by_expert = ("expert",) if self.layout.sizes["expert"] > 1 else ()
        tokens = [
            to_local(
                x.view(self.layout.parts(outer), self.layout.parts(across), -1, x.size(1)),
                mesh,
                (outer, (), inner, ()),
            ).flatten(0, 2)
            for x in map(Tensor.contiguous, (narrow(hidden), ids, scores))
        ]
        weights = [
            to_local(narrow(x) if x.dim() > 2 else x, mesh, (by_expert, *[()] * (x.dim() - 1)))
            for x in named.values()
        ]
        compute = functools.partial(self._with_weights, list(named))
        own = (functools.partial(self._own_experts, compute) if by_expert else compute)(
            *tokens, *weights
        )
        own = own.view(1, self.layout.parts(across), -1, own.size(1))
        total = to_global(own, mesh, (outer, (), inner, ()), summed=by_expert)
        return (
            mark_both_ways(total, mesh, (outer, across, inner, ())).flatten(0, 2).to(hidden.dtype)
        )


def install_experts(model: nn.Module, layout: Layout) -> None:
    """In the modules that have Transformers' interface for experts."""
    for module in model.modules() if layout.mesh.size() > 1 else ():
        is_known = hasattr(module, "_apply_gate") and hasattr(module, "config")
        if is_known and "forward" not in vars(module):
            vars(module).update(forward=_Forward(module, layout))
