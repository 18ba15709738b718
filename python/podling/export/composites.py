"""Turns the ops between a pattern's marks into a `stablehlo.composite`."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from podling.compile.jax.linking import operations
from podling.export.interpreter import MARK


def _mark(op: Any) -> dict[str, Any] | None:
    is_mark = op.name == "stablehlo.custom_call" and op.attributes["call_target_name"].value == MARK
    return json.loads(op.attributes["backend_config"].value) if is_mark else None


def _attribute(value: Any) -> Any:
    if isinstance(value, list):
        array: Any = np.array(value)
        return ir.DenseElementsAttr.get(array.astype(np.float32) if array.dtype == float else array)
    if isinstance(value, float):
        return ir.FloatAttr.get_f32(value)
    if type(value) is int:
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return (ir.BoolAttr if isinstance(value, bool) else ir.StringAttr).get(value)


def _uses(op: Any) -> Iterator[Any]:
    """Its operands, and the values that its regions close over."""
    inner = list(operations(op))
    blocks = [block for it in (op, *inner) for region in it.regions for block in region]
    own = {value for it in inner for value in it.results}
    own |= {value for block in blocks for value in block.arguments}
    return (value for it in (op, *inner) for value in it.operands if value not in own)


def _outline(module: Any, marks: list[Any], number: int) -> None:
    """What the outputs need besides the marked inputs, such as weights, follows those."""
    settings: dict[Any, Any] = {it: _mark(it) for it in marks}
    marks = sorted(marks, key=lambda it: settings[it]["pos"])
    inputs = [it.result for it in marks if settings[it]["is_input"]]
    outputs = [it for it in marks if not settings[it]["is_input"]]
    if not outputs:
        return
    name = settings[outputs[0]]["name"]
    if "." not in name:
        raise ValueError(f"A composite's name needs a namespace, as in 'mine.{name}'.")
    if len({(it["is_input"], it["pos"]) for it in settings.values()}) < len(marks):
        raise ValueError(f"{name}: make a new StableHLOCompositeBuilder for each use of it.")
    block = [it.operation for it in outputs[0].block]
    needed, body = dict.fromkeys(it.operands[0] for it in outputs), list[Any]()
    for op in reversed(block):
        if any(it in needed for it in op.results) and not _mark(op):
            body.insert(0, op)
            needed |= dict.fromkeys(_uses(op))
    known = {*inputs, *(value for op in body for value in op.results)}
    inputs += [value for value in needed if value not in known]

    types = [it.type for it in inputs], [it.result.type for it in outputs]
    symbol = f"{name}.impl_{number}"
    define: Any = func.FuncOp  # its stub lacks this constructor
    function = define(symbol, types, visibility="private", ip=ir.InsertionPoint(module.body))
    values = dict(zip(inputs, function.add_entry_block().arguments, strict=True))
    with ir.InsertionPoint(function.entry_block):
        for op in body:
            twin = op.clone().operation
            for it in (twin, *operations(twin)):
                for i, operand in enumerate(it.operands):
                    it.operands[i] = values.get(operand, operand)
            values |= zip(op.results, twin.results, strict=True)
        func.ReturnOp([values[it.operands[0]] for it in outputs])

    given = next((it["attr"] for it in settings.values() if it.get("attr")), "{}")
    composite = stablehlo.CompositeOp(
        types[1],
        inputs,
        name,
        symbol,
        num_composite_regions=0,
        composite_attributes={key: _attribute(it) for key, it in json.loads(given).items()},
        ip=ir.InsertionPoint(min(outputs, key=block.index)),
    )
    for op, result in zip(outputs, composite.results, strict=True):
        op.result.replace_all_uses_with(result)
        op.erase()
    for op in reversed(body):
        if not any(True for it in op.results for _ in it.uses):
            op.erase()


def build(module: Any) -> None:
    """A pattern that ends first lies within the others, and is outlined before them."""
    patterns: dict[str, list[Any]] = {}
    for op in operations(module.operation):
        if mark := _mark(op):
            patterns[mark["id"]] = [*patterns.pop(mark["id"], []), op]
    for number, marks in enumerate(patterns.values()):
        inputs = [it for it in marks if (_mark(it) or {})["is_input"]]
        with marks[-1].location:
            _outline(module, marks, number)
        for op in inputs:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()
