"""What one device does in a program, read from its optimized HLO."""

import math
import re
from dataclasses import dataclass, fields

from podling.dry_run import hlo_text
from podling.dry_run.flops import flops_of
from podling.dry_run.hlo_text import Computation, Instruction
from podling.dry_run.targets import Rates

_KERNELS = {"convolution", "copy", "custom-call", "dot", "fusion", "ragged-dot", "scatter", "sort"}
_SLICING = {"dynamic-slice", "dynamic-update-slice"}
# How often a ring moves the data.
_COLLECTIVES = {
    "all-gather": 1,
    "all-reduce": 2,
    "all-to-all": 1,
    "collective-broadcast": 1,
    "collective-permute": 1,
    "ragged-all-to-all": 1,
    "reduce-scatter": 1,
}


@dataclass(frozen=True)
class Cost:
    flops: float = 0
    traffic: float = 0  # bytes that kernels read and write
    network: float = 0
    open_loops: float = 0  # loops whose trips the compiler does not know, which count once

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*(vars(self)[it.name] + vars(other)[it.name] for it in fields(self)))

    def times(self, count: int) -> "Cost":
        return Cost(self.flops * count, self.traffic * count, self.network * count, self.open_loops)

    def seconds(self, rates: Rates) -> float:
        """All three at their peak rates, one after another: a model, and no timing."""
        return (
            self.flops / rates.flops + self.traffic / rates.traffic + self.network / rates.network
        )


def _source(instruction: Instruction) -> Instruction:
    while instruction.opcode == "bitcast":
        instruction = instruction.operands[0]
    return instruction


def _sliced_traffic(fused: Computation) -> int:
    """A fusion's traffic, where an array that is sliced or updated in place counts by the slice."""
    updates = [it for it in map(_source, fused.roots) if it.opcode == "dynamic-update-slice"]
    total = sum(it.operands[1].bytes for it in updates)
    total += sum(it.bytes for it in fused.roots if _source(it) not in updates)
    for parameter in (it for it in fused.instructions.values() if it.opcode == "parameter"):
        read = 0
        for user in fused.instructions.values():
            for place, operand in enumerate(user.operands):
                if _source(operand) is not parameter or user.opcode == "bitcast":
                    continue
                if place == 0 and user.opcode == "dynamic-slice":
                    read += user.bytes
                elif place or user not in updates:
                    read += parameter.bytes
        total += min(read, parameter.bytes)
    return total


def _group_size(it: Instruction) -> float:
    """Of a collective's devices, which XLA writes in three ways."""
    if listed := it.find(r"replica_groups=\{\{([\d,]+)"):
        return len(hlo_text.integers(listed))
    if mesh := it.find(r"replica_groups=mesh(\[.*?\].*?\})"):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", mesh))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", mesh.rpartition("{")[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return float(it.find(r"replica_groups=\[\d+,(\d+)\]") or "inf")


def _network(instruction: Instruction) -> float:
    name = instruction.opcode.removesuffix("-done")
    if name not in _COLLECTIVES:
        return 0
    start = instruction if name == instruction.opcode else instruction.operands[0]
    whole = start.operands if name == "reduce-scatter" else [instruction]
    # A device does not send its own share.
    return _COLLECTIVES[name] * sum(it.bytes for it in whole) * (1 - 1 / _group_size(start))


class _Program:
    def __init__(self, text: str, rates: Rates) -> None:
        self._rates = rates
        self._computations, self.entry = hlo_text.parse(text)

    def cost(self, name: str, in_loop: bool) -> Cost:
        instructions = self._computations[name].instructions.values()
        return sum((self._cost_of(it, in_loop) for it in instructions), Cost())

    def _cost_of(self, it: Instruction, in_loop: bool) -> Cost:
        if it.opcode == "while":
            trips = it.find(r'"known_trip_count": ?\{"n": ?"(\d+)"')
            body = self.cost(it.callees("body")[0], in_loop=True)
            return body.times(int(trips)) if trips else body + Cost(open_loops=1)
        if it.opcode == "conditional":
            names = it.callees("branch_computations")
            names += it.callees("true_computation") + it.callees("false_computation")
            branches = (self.cost(name, in_loop) for name in names)
            return max(branches, key=lambda branch: branch.seconds(self._rates))
        if it.opcode in ("call", "async-start"):
            [callee] = it.callees("(?:calls|to_apply)")
            return self.cost(callee, in_loop)

        traffic = it.bytes + sum(operand.bytes for operand in it.operands)
        if it.opcode in ("fusion", "fusion-start"):
            [callee] = it.callees("calls")
            inside = self.cost(callee, in_loop)
            # Else every trip of a loop over chunks would be charged for the whole array.
            if in_loop or it.opcode == "fusion-start":
                traffic = _sliced_traffic(self._computations[callee])
            return Cost(inside.flops, traffic, inside.network)
        if it.opcode in _SLICING:
            moved = it if it.opcode == "dynamic-slice" else it.operands[1]
            return Cost(traffic=2 * moved.bytes)
        return Cost(flops_of(it), traffic if it.opcode in _KERNELS else 0, _network(it))


def cost_of(text: str, rates: Rates) -> Cost:
    """A conditional costs what its slowest branch does at these rates."""
    program = _Program(text, rates)
    return program.cost(program.entry, in_loop=False)
