"""The nesting of arguments and results, in the JSON of PyTorch's `treespec_dumps`. PyTorch's own
reader imports any module that the text names."""

import collections
import json
from collections.abc import Iterator, Sequence
from typing import Any

from torch.utils import _pytree as pytree

Node = dict[str, Any]

_PROTOCOL = 1
_NAMEDTUPLE = "collections.namedtuple"


def _keys(context: Any, count: int) -> list[Any] | None:
    """Of a mapping. A dataclass and a defaultdict have theirs one level down."""
    for keys in (context, *context) if isinstance(context, list) else ():
        is_flat = isinstance(keys, list) and all(isinstance(it, str | int | float) for it in keys)
        if is_flat and len(keys) == count:
            return keys
    return None


def _has_json_context(kind: Any) -> bool:
    known = pytree.SUPPORTED_SERIALIZED_TYPES.get(kind)
    return (
        known is not None
        and known.from_dumpable_context is None
        and known.serialized_type_name != pytree.NO_SERIALIZED_TYPE_NAME_FOUND
    )


def _node(spec: pytree.TreeSpec) -> Node:
    if spec.is_leaf():
        return {"type": None, "context": None, "children_spec": []}
    context, keys = spec.context, _keys(spec.context, spec.num_children)
    if spec.type is collections.namedtuple:
        name, context = _NAMEDTUPLE, context._fields
    elif _has_json_context(spec.type) and json.loads(json.dumps(context, default=id)) == context:
        name = pytree.SUPPORTED_SERIALIZED_TYPES[spec.type].serialized_type_name
    else:
        name, context = "builtins.tuple" if keys is None else "builtins.dict", keys
    children = [_node(it) for it in spec.children()]
    return {"type": name, "context": json.dumps(context), "children_spec": children}


def dumps(spec: pytree.TreeSpec) -> str:
    return json.dumps([_PROTOCOL, _node(spec)])


def _context(node: Node) -> Any:
    try:
        return json.loads(node["context"])
    except (TypeError, ValueError):  # a class's own form, which only its code could read
        return node["context"]


def _paths(node: Node, path: str) -> Iterator[str]:
    if node["type"] is None:
        yield path
        return
    children = node["children_spec"]
    keys = node["type"] != _NAMEDTUPLE and _keys(_context(node), len(children))
    for key, child in zip(keys or range(len(children)), children, strict=True):
        yield from _paths(child, f"{path}[{key!r}]")


def leaf_count(text: str) -> int:
    return len(list(_paths(json.loads(text)[1], "")))


def argument_names(text: str) -> list[str]:
    """For each leaf of `(args, kwargs)`, such as "kwargs['mask']"."""
    args, kwargs = json.loads(text)[1]["children_spec"]
    return [*_paths(args, "args"), *_paths(kwargs, "kwargs")]


def _build(node: Node, leaves: Iterator[Any]) -> Any:
    if node["type"] is None:
        return next(leaves)
    children = [_build(it, leaves) for it in node["children_spec"]]
    context, kind = _context(node), pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.get(node["type"])
    keys = _keys(context, len(children))
    if kind and _has_json_context(kind) and (keys is not None or not issubclass(kind, dict)):
        return pytree.SUPPORTED_NODES[kind].unflatten_fn(children, context)
    if keys is None:
        return tuple(children)
    if node["type"] == _NAMEDTUPLE:
        return collections.namedtuple("Output", keys, rename=True)(*children)
    return dict(zip(keys, children, strict=True))


def unflatten(text: str, leaves: Sequence[Any]) -> Any:
    """A class that this process has not registered becomes a dict, or else a tuple."""
    return _build(json.loads(text)[1], iter(leaves))
