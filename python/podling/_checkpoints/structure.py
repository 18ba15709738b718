"""The nesting of a state dict, of which PyTorch's flat names lose integer keys and empty dicts."""

from collections.abc import Iterator, Mapping
from typing import Any

from podling._checkpoints.files import Checkpoint, Path

# The flat name of an entry, or its parts by key (a string) or by place in a list (an integer).
Saved = str | dict[Any, Any]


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


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The value and all that it nests, with their paths as PyTorch spells them."""
    yield path, value
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from walk(part, (*path, str(key)))
    elif isinstance(value, list):
        for i, part in enumerate(value):
            yield from walk(part, (*path, i))


def numbered(state: Mapping[Any, Any]) -> list[Path]:
    """The dicts that have no keys but integers, as an optimizer's state."""
    dicts = ((path, it) for path, it in walk(state) if isinstance(it, Mapping))
    return [path for path, it in dicts if all(type(key) is int for key in it)]


def saved_tree(checkpoint: Checkpoint) -> tuple[dict[Any, Saved], set[Path]]:
    """What the checkpoint holds, and which of its dicts are numbered."""
    root: dict[Any, Saved] = {}

    def node_at(path: Path) -> dict[Any, Any]:
        node: Any = root
        for key in path:
            node = node.setdefault(key, {})
        return node

    paths = checkpoint.metadata.planner_data or {}
    for name in {**paths, **checkpoint.metadata.state_dict_metadata}:  # in the state dict's order
        *parents, last = paths.get(name, (name,))
        node_at(tuple(parents))[last] = name
    if checkpoint.numbered is None:  # plain PyTorch wrote it
        dicts = [(path, it) for path, it in walk(root) if isinstance(it, dict) and it]
        return root, {path for path, it in dicts if all(str(key).isdecimal() for key in it)}
    for path in checkpoint.numbered:
        node_at(path)
    return root, set(checkpoint.numbered)
