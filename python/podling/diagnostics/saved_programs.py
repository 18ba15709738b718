"""XLA_SAVE_TENSORS_FILE: each program that is compiled, with the lines that cut it."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any

from podling import _engine
from podling.job import job, stacks
from podling_host.base.environment import variable


def _values(recipe: _engine.Recipe) -> Iterator[tuple[list[str], str, list[str], str]]:
    """Each op's results, name, operands and types. Inputs count as ops."""

    def name(ref: int) -> str:
        return f"input{~ref}" if ref < 0 else f"v{ref}"

    for index, given in enumerate(recipe.inputs):
        kind = "number" if given.is_scalar else "tensor"
        yield [name(~index)], kind, [], "{}{}".format(*given.type)
    slot = 0
    for op, _, operands, results, _, _ in recipe.ops():
        types = ", ".join(f"{dtype}{shape}" for dtype, shape in results)
        yield [*map(name, range(slot, slot + len(results)))], op, [*map(name, operands)], types
        slot += len(results)


def _text(recipe: _engine.Recipe) -> str:
    lines = [
        f"{', '.join(results)} = {op}({', '.join(operands)}) : {types}"
        for results, op, operands, types in _values(recipe)
    ]
    return "\n".join([*lines, "return " + ", ".join(f"v{slot}" for slot in recipe.outputs)])


def _dot(recipe: _engine.Recipe) -> str:
    lines = []
    for results, op, operands, types in _values(recipe):
        for result in results:
            lines.append(f"  {result} [label={json.dumps(f'{op} {types}')}]")
            lines += [f"  {operand} -> {result}" for operand in operands]
    return "\n".join(["digraph step {", *lines, "}"])


def to_hlo(module: str) -> Any:
    try:
        from jaxlib import _jax
    except ImportError:
        raise RuntimeError(
            "HLO needs jaxlib's converter. Run `pip install 'podling[simulate]'`, or choose "
            "stablehlo."
        ) from None
    return _jax.mlir.mlir_module_to_xla_computation(module)


def _hlo(recipe: _engine.Recipe) -> str:
    return str(to_hlo(recipe.take_module()).as_hlo_text())


_FORMATS = {"text": _text, "dot": _dot, "hlo": _hlo, "stablehlo": _engine.Recipe.take_module}


def append(path: str, text: str) -> None:
    """Each of a job's processes has a file of its own."""
    own = f"{path}.{job.process().rank}" if job.process().count > 1 else path
    with open(own, "a", encoding="utf-8") as file:
        file.write(f"{text}\n")


@contextlib.contextmanager
def save(recipe: _engine.Recipe) -> Iterator[None]:
    yield
    if (path := variable("XLA_SAVE_TENSORS_FILE")) and recipe.compiled:
        form = variable("XLA_SAVE_TENSORS_FMT") or "text"
        if form not in _FORMATS:
            raise RuntimeError(
                f"XLA_SAVE_TENSORS_FMT is {form!r}, but must be one of {', '.join(_FORMATS)}."
            )
        lines = "".join(f"  {line}\n" for line in stacks.lines(stacks.walk(sys._getframe())))
        head = f"Program {recipe.number} on xla:{recipe.device}, cut by {recipe.cause} at:\n{lines}"
        append(path, f"{head}## BEGIN_GRAPH\n{_FORMATS[form](recipe).strip()}\n## END_GRAPH\n")
    recipe.take_module()  # a recipe may be kept for long, and its text is large
