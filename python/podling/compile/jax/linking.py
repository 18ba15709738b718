"""Turns a module of JAX's into private functions that any program can hold."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from podling import _engine

# They describe the arguments and results of a whole program.
_OF_A_PROGRAM = ("arg_attrs", "res_attrs")


@dataclass(frozen=True)
class Function:
    name: str
    text: str
    results: list[tuple[str, list[int]]]

    def define(self, origin: str = "") -> int:
        """A handle for `torch.ops.podling.call`. Equal functions get the same, however often they
        are traced, so that a step with a new lambda is still the same program."""
        key = self.name, origin
        if key not in _handles:
            handle = _engine.define_function(self.name, self.text, self.results, origin)
            _handles.setdefault(key, handle)
        return _handles[key]


_handles: dict[tuple[str, str], int] = {}


def operations(parent: Any) -> Iterator[Any]:
    for region in parent.regions:
        for block in region:
            for op in block:
                yield op.operation
                yield from operations(op.operation)


def custom_calls(module: ir.Module) -> set[str]:
    return {
        op.attributes["call_target_name"].value
        for op in operations(module.operation)
        if op.name == "stablehlo.custom_call"
    }


def _rename(module: ir.Module, functions: list[Any], prefix: str) -> None:
    for number, function in enumerate(functions):
        old = function.attributes["sym_name"].value
        new = f"{prefix}_{number}" if number else prefix
        ir.SymbolTable.replace_all_symbol_uses(old, new, module.operation)
        ir.SymbolTable.set_symbol_name(function, new)


def _text(functions: list[Any]) -> str:
    return "\n".join(it.get_asm(enable_debug_info=False, use_local_scope=True) for it in functions)


def private_functions(module: ir.Module) -> tuple[str, str]:
    """The entry's name and the text of all. Names follow from the content, so that replicas and
    later runs write the same program, and two different functions never share one."""
    with module.context:
        functions: list[Any] = [
            op.operation for op in module.body if op.operation.name == "func.func"
        ]
        functions.sort(key=lambda it: it.attributes["sym_name"].value != "main")
        for function in functions:
            ir.SymbolTable.set_visibility(function, "private")
            for attribute in _OF_A_PROGRAM:
                if attribute in function.attributes:
                    del function.attributes[attribute]
        functions += [op.operation for op in module.body if op.operation.name == "sdy.mesh"]
        _rename(module, functions, "podling.unnamed")
        name = f"jax_{hashlib.sha256(_text(functions).encode()).hexdigest()[:16]}"
        _rename(module, functions, name)
        return name, _text(functions)


def function_of(module: ir.Module) -> Function:
    main: Any = ir.SymbolTable(module.operation)["main"]
    results = [(str(it.element_type), list(it.shape)) for it in main.type.results]
    return Function(*private_functions(module), results)
