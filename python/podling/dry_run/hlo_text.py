"""Reads XLA's HLO text, as far as the cost model needs."""

import math
import re
from dataclasses import dataclass, field

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")


@dataclass(frozen=True)
class Array:
    bits: int
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(eq=False)
class Instruction:
    opcode: str
    arrays: list[Array]  # several for a tuple
    operands: list["Instruction"]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(array.size * array.bits // 8 for array in self.arrays)

    def find(self, pattern: str) -> str:
        """The pattern's first group among the attributes, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def numbers(self, name: str) -> list[int]:
        """A list, whether it is an attribute or in the JSON of the backend's configuration."""
        return integers(self.find(rf'\b{name}"?[=:] ?[{{\[]([^}}\]]*)'))

    def callees(self, name: str) -> list[str]:
        return re.findall(r"[\w.-]+", self.find(rf"\b{name}=(\{{[^}}]*|[^\s,]+)"))


@dataclass
class Computation:
    instructions: dict[str, Instruction] = field(default_factory=dict)
    roots: list[Instruction] = field(default_factory=list)  # the parts, if the root is a tuple


def integers(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", text)]


def _split_operands(rest: str) -> tuple[str, str]:
    depth = 1
    for bracket in re.finditer(r"[()]", rest):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return rest[: bracket.start()], rest[bracket.end() :]
    return rest, ""


def parse(text: str) -> tuple[dict[str, Computation], str]:
    """The computations by name, and the name of the entry."""
    computations, entry, current = {}, None, Computation()
    for line in text.splitlines():
        if header := _HEADER.match(line):
            current = computations[header[2]] = Computation()
            entry = header[2] if header[1] else entry
        elif found := _INSTRUCTION.match(line):
            is_root, name, types, opcode, rest = found.groups()
            inside, attributes = _split_operands(rest)
            known = current.instructions
            names = re.findall(r"([\w.-]+)(?:,|$)", inside)
            operands = [known[it] for it in names if it in known and opcode != "constant"]
            arrays = [Array(int(b or 8), tuple(integers(s))) for b, s in _ARRAY.findall(types)]
            instruction = known[name] = Instruction(opcode, arrays, operands, attributes)
            if is_root:
                current.roots = operands if opcode == "tuple" else [instruction]
    if entry is None:
        raise ValueError(f"expected HLO text with an ENTRY computation, but got {text[:60]!r}")
    return computations, entry
