"""What a function's code can read, as far as its bytecode tells."""

import dis
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

# With these, code reads attributes that it does not name.
_REFLECTION = frozenset(
    ("vars", "__dict__", "__getattribute__", "__reduce_ex__", "attrgetter", "methodcaller")
)


@dataclass(frozen=True)
class Reads:
    names: frozenset[str]  # of attributes and globals, and any string that could be one
    strings: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    reflects: bool


def _strings(constants: Iterable[Any]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, tuple | frozenset):
            yield from _strings(constant)
        elif isinstance(constant, str) and constant.isidentifier():
            yield constant


def _names_its_attribute(following: list[dis.Instruction]) -> bool:
    """Whether these, after `getattr` is loaded, are `x.y, "name"` and at most a simple default."""
    start = next(i for i, it in enumerate(following) if it.opname != "PUSH_NULL")
    rest = [it for it in following[start + 1 :] if it.opname not in ("LOAD_ATTR", "EXTENDED_ARG")]
    loads = following[start].opname
    if not loads.startswith("LOAD_") or loads.count("LOAD_") > 1 or rest[0].opname != "LOAD_CONST":
        return False
    has_default = rest[1].opname.startswith(("LOAD_", "BUILD_"))
    call = rest[1 + has_default]
    return call.opname.startswith(("PRECALL", "CALL")) and call.arg == 2 + has_default


@functools.lru_cache(1 << 14)
def reads_of(code: CodeType) -> Reads:
    instructions = list(dis.get_instructions(code))
    strings = frozenset(_strings(code.co_consts))
    names = strings.union(code.co_names)
    computes_a_name = any(
        it.opname == "LOAD_GLOBAL"
        and it.argval == "getattr"
        and not _names_its_attribute(instructions[i + 1 :] + instructions[-1:] * 3)
        for i, it in enumerate(instructions)
    )
    return Reads(
        names | {code.co_name},
        strings,
        frozenset(it.argval for it in instructions if it.opname.endswith("_GLOBAL")),
        frozenset(it.argval for it in instructions if it.opname == "IMPORT_NAME"),
        computes_a_name or not names.isdisjoint(_REFLECTION),
    )


def nested(code: CodeType) -> list[CodeType]:
    """The functions that it defines."""
    return [item for item in code.co_consts if isinstance(item, CodeType)]
