"""Finds out what each program of a dry run needs, with as little compiling as will do."""

import collections
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from podling import _engine
from podling.dry_run.arrays import Array, arrays_of
from podling.dry_run.compiler import Compiler, CompilerError
from podling.dry_run.cost import cost_of
from podling.dry_run.journal import Journal
from podling.dry_run.targets import Target

_MOST_TENSORS = 10
_SMALLEST_SHARE = 100  # of the largest tensor, a hundredth
_REPLICATED = b""  # as an xla.OpSharding
_OUT_OF_MEMORY = re.compile(r"memory (on|in memory space) hbm|would exceed memory.*hbm", re.I)
# Making a large model's weights, and its first step, would each take as long to compile as the
# step that repeats, and need no more memory. Programs of this size wait until they run again.
_LARGE_LINES = 10_000
# Their results then count as whole on every device, which is fair only if those are small.
_MOST_UNDECIDED_SHARE = 0.05


@dataclass
class Program:
    number: int
    module: str
    options: bytes
    signature: _engine.Signature
    arguments: list[Array]
    results: list[Array]
    shardings: list[bytes]
    temporary_bytes: int = 0


def _least_needs(program: Program, devices: int) -> dict[str, Any]:
    """What no compiler could do without."""
    signature, arguments = program.signature, program.arguments
    results = [it.shard_bytes for it in program.results]
    for i in signature.undecided:
        results[i] //= devices
    return {
        "argument_bytes": sum(it.shard_bytes for it in arguments),
        "result_bytes": sum(results),
        "alias_bytes": sum(arguments[i].shard_bytes for i in signature.aliased),
        "temporary_bytes": 0,
        "code_bytes": 0,
    }


def _largest(held: Sequence[Array], computed: Sequence[tuple[Array, str]]) -> list[dict[str, Any]]:
    counts = collections.Counter(held)
    rows = [(it, count, "") for it, count in counts.items()]
    shards = {(it.dtype, it.shard_shape) for it in counts}
    for array, origin in computed:
        if (array.dtype, array.shape) not in shards:
            rows.append((array, 0, origin))
    rows.sort(key=lambda row: -row[0].shard_bytes)
    rows = [row for row in rows if row[0].shard_bytes * _SMALLEST_SHARE >= rows[0][0].shard_bytes]
    # Temporaries would crowd out the weights.
    chosen = [row for row in rows if row[1]][: _MOST_TENSORS // 2]
    chosen += [row for row in rows if not row[1]][: _MOST_TENSORS // 2]
    return [
        {
            "dtype": array.dtype,
            "shape": array.shape if count else None,
            "shape_per_device": array.shard_shape,
            "bytes_per_device": array.shard_bytes,
            "count": count or None,
            "name": origin or None,
        }
        for array, count, origin in rows
        if (array, count, origin) in chosen
    ]


class Programs:
    def __init__(self, journal: Journal, compiler: Compiler, target: Target) -> None:
        self._journal, self._compiler, self._target = journal, compiler, target
        self._numbers = itertools.count()
        self._waiting: dict[int, Program] = {}
        self._is_hopeless = False
        self._has_repeated = False
        self._ending: tuple[str, str] | None = None
        self.count = 0
        self.steps = 0  # how many have been recorded

    def add(self, module: str, options: bytes, signature: _engine.Signature) -> Program:
        self.count += 1
        arguments, results = arrays_of(signature.arguments), arrays_of(signature.results)
        shardings = [_REPLICATED] * len(results)
        program = Program(
            next(self._numbers), module, options, signature, arguments, results, shardings
        )
        undecided = sum(results[i].shard_bytes for i in signature.undecided)
        is_large = module.count("\n") > _LARGE_LINES
        waits = (
            self.steps < 2
            and is_large
            and undecided < _MOST_UNDECIDED_SHARE * self._target.memory_bytes
        )
        if waits:
            self._waiting[program.number] = program
        found = self._analyze(program, compiles=not waits)
        if tiles := found.get("result_tiles"):
            program.results = [it.split(n) for it, n in zip(results, tiles, strict=True)]
            program.shardings = found["result_shardings"]
        self._record(program, found)
        if signature.undecided and found["too_large"]:  # nobody can tell the engine where they lie
            self._ending = ("hopeless", "")
        return program

    def end_if_due(self) -> None:
        """`add` leaves this for later, so that its program still reaches XLA_SAVE_TENSORS_FILE."""
        if self._ending:
            self._journal.end(*self._ending)

    def before_run(self, program: Program) -> None:
        if self.steps >= 2:
            self._has_repeated = True
            self._catch_up(program.number)

    def finish(self) -> None:
        """With no second step, the first is all that there is to know."""
        if self.steps and not self._has_repeated:
            for number in list(self._waiting):
                self._catch_up(number)

    def _catch_up(self, number: int) -> None:
        if program := self._waiting.pop(number, None):
            self._record(program, self._analyze(program, compiles=True))
            self.end_if_due()

    def _record(self, program: Program, found: dict[str, Any]) -> None:
        aliased, program.temporary_bytes = set(program.signature.aliased), found["temporary_bytes"]
        held = [it for i, it in enumerate(program.arguments) if i not in aliased]
        self._journal.add(
            "program",
            number=program.number,
            mode=_engine.mode().name.lower(),
            tensors=_largest(held + program.results, found.pop("computed", ())),
            **{k: v for k, v in found.items() if k not in ("result_tiles", "result_shardings")},
        )

    def _analyze(self, program: Program, compiles: bool) -> dict[str, Any]:
        least = _least_needs(program, self._target.devices)
        total = least["argument_bytes"] + least["result_bytes"] - least["alias_bytes"]
        # Once the answer is no, minutes in the compiler would add little to it.
        self._is_hopeless |= total > self._target.memory_bytes
        if self._is_hopeless or not compiles:
            return least | {"compiled": False, "too_large": self._is_hopeless}
        self._journal.add("compiling", lines=program.module.count("\n"))
        try:
            found = self._compiler.compile(program.module, program.options)
        except CompilerError as error:
            if not _OUT_OF_MEMORY.search(str(error)):
                self._ending = ("compiler", str(error))
                return least | {"compiled": False, "too_large": False}
            self._is_hopeless = True
            return least | {"compiled": False, "too_large": True, "refusal": str(error)}
        if (hlo := found.pop("hlo")) and self._journal.settings.keeps_hlo:
            self._journal.hlo_path(program.number).write_text(hlo, encoding="utf-8")
        # XLA counts a loop's body once, and on a TPU it turns products into loops over shards.
        sharers = self._target.devices if _engine.mode() == _engine.Mode.SPMD else 1
        products = program.signature.product_flops / sharers
        flops = max(found["flops"], products)
        if hlo and self._compiler.name == "cuda":  # where XLA counts nothing
            flops = cost_of(hlo, self._target.rates).flops
        return found | {"flops": flops, "compiled": True, "too_large": False}
