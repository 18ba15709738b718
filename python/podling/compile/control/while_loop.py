"""A loop that the device decides to end.

How many rounds it takes is unknown when memory is laid out, so its backward pass computes their
states again, from one checkpoint for each bit of the round's number. That takes n log n rounds.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from podling.compile.control.body import Body, Function, Operand, attach, trace_loop

_BITS = 31


def _ones_in(number: Tensor) -> Tensor:
    bits = (number >> torch.arange(_BITS, device=number.device)) & 1
    return bits.sum().reshape(1)


class _Backward:
    def __init__(self, body: Body, state: dict[int, int], inputs: list[Tensor]) -> None:
        gradients = list(body.gradients.values())
        needed = {*body.operands(gradients, True, True), *body.operands(list(state.values()))}
        self.saved = [*state, *sorted(needed - {*state, *body.cotangents.values()})]
        self._advance = body.extract(self.saved, list(state.values()))
        self._pull = body.extract([*body.cotangents.values(), *self.saved], gradients, True)
        self._size, self._carried = len(state), len(body.cotangents)
        self._sums = [(x.shape, x.dtype) for x in inputs[self._carried :]]

    def __call__(
        self, given: list[Operand], dtypes: list[torch.dtype], device: torch.device
    ) -> Any:
        size, carried = self._size, self._carried
        incoming, (*saved, rounds) = given[:carried], given[carried:]
        first, constants = saved[:size], saved[size:]

        def advance(target: Tensor, at: Tensor, *rest: Tensor) -> list[Tensor]:
            state, slots = rest[:size], rest[size:]
            found = self._advance.run([*state, *constants], [], device)
            state = tuple(new.to(old.dtype) for new, old in zip(found, state, strict=True))
            slot = _ones_in(at + 1)
            stored = [s.index_copy(0, slot, x[None]) for s, x in zip(slots, state, strict=True)]
            return [target, at + 1, *state, *stored]

        # A state lies in the slot that counts its number's ones. So the slots hold the states
        # whose numbers are the leading bits of the last one computed, and `start` is among those.
        def step_back(left: Tensor, start: Tensor, *rest: Tensor) -> list[Tensor]:
            slots, gradients = rest[:size], rest[size:]
            state = [it.index_select(0, _ones_in(start))[0] for it in slots]
            target = left - 1
            _, _, *now = while_loop(_is_short, advance, [target, start, *state, *slots])
            operands = [*gradients[:carried], *now[:size], *constants]
            found = self._pull.run(operands, dtypes, device)
            sums = map(torch.add, gradients[carried:], found[carried:])
            return [target, target & (target - 1), *now[size:], *found[:carried], *sums]

        slots = [x.expand(_BITS + 1, *x.shape) for x in first]
        sums = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in self._sums]
        carry = [rounds, torch.zeros_like(rounds), *slots, *incoming, *sums]
        with torch.autocast("xla", enabled=False):
            return while_loop(lambda left, *_: left > 0, step_back, carry)[2 + size :]


def _is_short(target: Tensor, at: Tensor, *_: Tensor) -> Tensor:
    return at < target


def while_loop(condition: Callable[..., Any], step: Function, init: list[Tensor]) -> list[Tensor]:
    """`carry = step(*carry)` while `condition(*carry)` holds. Both take xla tensors."""
    device = init[0].device

    def test(carry: Sequence[Tensor]) -> Tensor:
        with torch.no_grad():
            holds = torch.as_tensor(condition(*carry), device=device)
        if holds.numel() != 1 or holds.dtype != torch.bool:
            raise RuntimeError(
                f"while_loop: the condition must give one boolean, but gave a {holds.dtype} of "
                f"shape {list(holds.shape)}."
            )
        return holds.reshape(())

    def one_round(_: Tensor, rounds: Tensor, *carry: Tensor) -> list[Tensor]:
        outputs = step(*carry)
        if not isinstance(outputs, tuple | list) or len(outputs) != len(carry):
            raise RuntimeError(f"while_loop: the body must return a tuple of {len(carry)} tensors.")
        return [test(outputs), rounds + 1, *outputs]

    carry = [test(init), torch.zeros((), dtype=torch.int64, device=device), *init]
    body = trace_loop("while_loop", one_round, carry, [], device)
    values = body.values(carry, rounds=None)
    state = dict(zip(body.arguments, body.results, strict=True)) | body.hidden
    results = list(state.values())
    operands = [*state, *(ref for ref in body.operands(results) if ref not in state)]
    op = body.extract(operands, results).while_loop()
    found = op.run([values[ref] for ref in operands], [x.dtype for x in carry], device)
    outputs, hidden = found[: len(carry)], found[len(carry) :]
    if body.gradients:
        everything = carry + body.sources
        inputs = [everything[i] for i in body.gradients]
        backward = _Backward(body, state, inputs)
        saved = [*(values[ref] for ref in backward.saved), outputs[1]]
        attach(outputs, body.cotangents, inputs, saved, backward)
    body.write_back(hidden)
    return outputs[2:]
