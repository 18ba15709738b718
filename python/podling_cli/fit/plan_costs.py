"""What each plan would need, by arithmetic alone. It serves to choose the few that are compiled."""

import itertools
import math
from dataclasses import dataclass

from podling.dry_run.cost import Cost
from podling_host.base.plan import AXES, Plan

# For each kind of recomputation: the share of the products' bytes that is kept for the backward
# pass, the arithmetic, and how often activations of that size are read or written.
_RECOMPUTING = {"none": (2, 1.0, 8), "cheap": (1, 1.0, 10), "all": (0, 4 / 3, 12)}
_LARGEST_TENSOR_AXIS = 8
# More blocks than this take minutes to compile, unless they are a loop.
_MOST_UNROLLED = 40


@dataclass(frozen=True)
class Workload:
    """As podling/dry_run/probe.py finds it. The bytes are those of the whole batch."""

    parameters: int
    weight_bytes: int
    trained_bytes: int
    element_bytes: int
    heads: int  # 0 where there are none, as for the next two
    experts: int
    blocks: int
    rows: int
    length: int
    hidden_bytes: int  # between two blocks
    product_bytes: int  # of all blocks
    expert_parameters: int = 0


def batch_parts(plan: Plan) -> int:
    return (plan.data or 1) * (plan.fsdp or 1) * plan.expert


def plans(work: Workload, devices: int) -> list[Plan]:
    """All that split the whole batch over all devices."""
    divisors = [it for it in range(1, devices + 1) if devices % it == 0]
    choices = [
        [it for it in divisors if (count or 1) % it == 0]
        for count in (work.rows, work.experts, work.length, work.heads or _LARGEST_TENSOR_AXIS)
    ]
    kinds = [(it, False) for it in (_RECOMPUTING if work.blocks else ["none"])]
    if work.blocks > _MOST_UNROLLED:  # a loop keeps at most what "cheap" does
        kinds = [("cheap", True), ("all", True), ("all", False)]
    found = []
    for data, expert, context, tensor in itertools.product(*choices):
        fsdp, rest = divmod(devices, data * expert * context * tensor)
        if not rest and work.rows % (data * fsdp * expert) == 0 and tensor <= _LARGEST_TENSOR_AXIS:
            axes = data, fsdp, expert, context, tensor
            found += [Plan(*axes, how, work.parameters, loop) for how, loop in kinds]
    return found


def _sent(parts: int) -> float:
    """The share of a tensor that each device sends, to gather or scatter it."""
    return (parts - 1) / parts


def _gathered(work: Workload, plan: Plan) -> tuple[float, float]:
    """The bytes of the experts' weights that a device uses, and of the others."""
    experts = work.expert_parameters * work.element_bytes
    return experts / plan.expert, (work.parameters * work.element_bytes - experts) / plan.tensor


def _shares(work: Workload, plan: Plan) -> tuple[int, float, float, float, float]:
    """The devices; and the bytes on each of all state, of the weights once they are gathered, of
    what lies between two blocks, and of the products."""
    devices = math.prod(getattr(plan, it) for it in AXES)
    # With gradients and Adam's two moments.
    state = (work.weight_bytes + 3 * work.trained_bytes) * (plan.data or 1) / devices
    weights = sum(_gathered(work, plan))
    hidden = work.hidden_bytes * plan.tensor / devices
    return devices, state, weights, hidden, work.product_bytes / devices


def memory_bytes(work: Workload, plan: Plan) -> float:
    _, state, weights, hidden, products = _shares(work, plan)
    blocks, kept = max(work.blocks, 1), _RECOMPUTING[str(plan.recompute)][0]
    return state + kept * products + blocks * hidden + 2 * (products + weights) / blocks


def cost(work: Workload, plan: Plan) -> Cost:
    devices, state, weights, hidden, products = _shares(work, plan)
    data, blocks = plan.data or 1, max(work.blocks, 1)
    _, arithmetic, touched = _RECOMPUTING[str(plan.recompute)]
    passes = 3 if plan.recompute == "all" else 2
    experts, others = _gathered(work, plan)
    network = 3 * others * _sent(devices // data // plan.tensor)
    network += 3 * experts * _sent(devices // data // plan.expert)
    network += 2 * work.trained_bytes * data / devices * _sent(data)
    network += blocks * hidden * passes * 4 * _sent(plan.tensor)
    network += blocks * hidden / plan.tensor * passes * 2 * (plan.context + plan.expert - 2)
    flops = 6 * work.parameters * work.rows * work.length * arithmetic / devices
    return Cost(flops, 2 * state + 3 * weights + touched * products, network)
