"""The nesting of a state dict, of which PyTorch's flat names lose keys' types and empty dicts."""

import pickle
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

Path = tuple[str | int, ...]
# None for a string, which is its own label. Any other but an integer is pickled.
Key = int | bytes | None
# An entry's flat name, a list of trees, or a dict with a key and a tree for each label.
Tree = str | list[Any] | dict[str, tuple[Key, Any]]


def is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def require_mapping(op: str, state: Any) -> None:
    if not isinstance(state, Mapping):
        raise TypeError(
            f"CheckpointManager.{op}: expected a dict, such as {{'model': model}}, but got "
            f"{type(state).__name__}."
        )


def unpack(value: Any) -> Any:
    """With models, optimizers and the like replaced by their state dicts."""
    if is_stateful(value):
        return value.state_dict()
    if isinstance(value, Mapping):
        return {key: unpack(part) for key, part in value.items()}
    if isinstance(value, tuple) and any(is_stateful(part) for part in value):
        raise TypeError(
            "CheckpointManager.save: a tuple is saved as one value, so the objects in it could not "
            "be restored in place. Put them in a list or a dict."
        )
    return [unpack(part) for part in value] if type(value) is list else value


def walk(value: Any) -> Iterator[Any]:
    """The value and all that its dicts and lists nest."""
    yield value
    if isinstance(value, Mapping | list):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from walk(part)


def dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


def _labels(keys: Iterable[Any]) -> dict[str, Any]:
    """The keys by the strings that stand for them in flat names, where 1 and "1" must differ."""
    keys, labels = list(keys), {}
    taken = {key for key in keys if type(key) is str}
    for key in keys:
        label = str(key)
        while type(key) is not str and label in taken:
            label += "'"
        taken.add(label)
        labels[label] = key
    return labels


def _stored_key(key: Any, path: Path) -> Key:
    if type(key) in (str, int):
        return None if type(key) is str else key
    try:
        if torch.is_tensor(key):
            raise TypeError("a tensor would not find its entry again")
        return pickle.dumps(key, protocol=2)
    except Exception as error:
        raise TypeError(f"the key of {dotted(path)} cannot be saved: {error}") from error


def describe(value: Any, path: Path = ()) -> tuple[Any, Tree]:
    """`value` with labels for keys, and its tree. As in PyTorch's flat names, a list is one entry
    unless it nests a tensor or a dict."""
    if isinstance(value, Mapping):
        labelled, tree = {}, {}
        for label, key in _labels(value).items():
            labelled[label], part = describe(value[key], (*path, label))
            tree[label] = _stored_key(key, (*path, label)), part
        return labelled, tree
    if isinstance(value, list) and any(
        isinstance(it, Mapping | torch.Tensor) for it in walk(value)
    ):
        parts = [describe(part, (*path, i)) for i, part in enumerate(value)]
        return [part for part, _ in parts], [part for _, part in parts]
    return value, dotted(path)


def renamed(tree: Tree, names: Mapping[str, str]) -> Any:
    if isinstance(tree, dict):
        return {label: (key, renamed(part, names)) for label, (key, part) in tree.items()}
    if isinstance(tree, list):
        return [renamed(part, names) for part in tree]
    return names.get(tree, tree)


def from_paths(paths: Mapping[str, Path], numbered: list[Path] | None) -> Tree:
    """The tree of a checkpoint that records none. Version 1 lists the dicts that are empty or have
    integer keys; for PyTorch's own, those whose keys are all digits are taken to."""
    root: dict[Any, Any] = {}
    listed = set(numbered or ())

    def node_at(path: Iterable[str | int]) -> dict[Any, Any]:
        node = root
        for step in path:
            node = node.setdefault(step, {})
        return node

    def convert(node: Any, path: Path) -> Tree:
        if isinstance(node, str):
            return node
        if any(type(step) is int for step in node):
            return [convert(node.get(i, {}), (*path, i)) for i in range(max(node) + 1)]
        is_numbered = all(it.isdecimal() for it in node) if numbered is None else path in listed
        return {
            it: (
                int(it) if is_numbered and it.removeprefix("-").isdecimal() else None,
                convert(part, (*path, it)),
            )
            for it, part in node.items()
        }

    for name, (*parents, last) in paths.items():
        node_at(parents)[last] = name
    for path in numbered or ():
        node_at(path)
    return convert(root, ())
