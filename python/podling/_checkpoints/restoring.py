"""One restore: all that is needed is checked and read first, and only then is anything changed."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from podling import _engine
from podling._checkpoints import shards, structure
from podling._checkpoints.files import Checkpoint, Path
from podling._checkpoints.structure import Saved, is_stateful
from podling._devices import is_xla

# Puts what was read in its place, and returns the restored value.
Apply = Callable[[], Any]


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    return any(test(part) for _, part in structure.walk(value))


def _needs_data(value: Any) -> bool:
    return _holds(value, lambda it: torch.is_tensor(it) or is_stateful(it))


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def _dotted(path: Iterable[Any]) -> str:
    return ".".join(map(str, path))


class Restore:
    def __init__(self, checkpoint: Checkpoint, state: Mapping[Any, Any]) -> None:
        self._checkpoint = checkpoint
        self._described = checkpoint.metadata.state_dict_metadata
        self._fillings: dict[str, shards.Filling] = {}
        self._values: dict[str, Any] = {}  # also the tensors that `state` has no place for
        tree, self._numbered = structure.saved_tree(checkpoint)
        self.apply = self._match_dict(state, tree, (), everything=False)

    def read(self, threads: int) -> None:
        reads = create_default_local_load_plan(self._values, self._checkpoint.metadata).items
        reads += [read for filling in self._fillings.values() for read in filling.reads]
        self._checkpoint.read(reads, self._deliver, threads)

    def _deliver(self, read: ReadItem, content: Any) -> None:
        name = read.dest_index.fqn
        if read.type == LoadItemType.BYTE_IO:
            self._values[name] = content
            return
        part = shards.box(content.detach(), read.storage_offsets, read)
        if name in self._fillings:
            self._fillings[name].region(read).copy_(part)
        else:
            shards.box(self._values[name], read.dest_offsets, read).copy_(part)

    def _refuse(self, path: Path, why: str) -> ValueError:
        return ValueError(
            f"CheckpointManager.restore: the state dict has {_dotted(path)}, but "
            f"{self._checkpoint.folder} {why}. Leave it out, or restore into {{}} to see what is "
            "there."
        )

    def _match(self, have: Any, saved: Saved, path: Path, everything: bool) -> Apply:
        """With `everything`, saved entries that `have` lacks are added to it."""
        if is_stateful(have):
            return self._match_object(have, saved, path)
        if isinstance(saved, str):
            return self._match_entry(have, saved, path)
        is_list = any(type(key) is int for key in saved)
        if not isinstance(have, list if is_list else Mapping):
            if _needs_data(have):
                raise self._refuse(path, f"holds a {'list' if is_list else 'dict'} there")
            have = [] if is_list else {}
        match = self._match_list if is_list else self._match_dict
        return match(have, saved, path, everything)

    def _match_entry(self, have: Any, name: str, path: Path) -> Apply:
        saved = self._described[name]
        if not (isinstance(saved, TensorStorageMetadata) and shards.is_plain(have)):
            if _needs_data(have):
                raise self._refuse(path, "holds another kind of value there")
            self._values[name] = None
            if isinstance(saved, TensorStorageMetadata):
                dtype = saved.properties.dtype
                self._values[name] = torch.empty(saved.size, dtype=dtype, device="cpu")
            return lambda: self._values[name]
        self._fillings[name] = shards.Filling(name, have, saved)

        def fill() -> torch.Tensor:
            self._fillings.pop(name).upload()
            return have

        return fill

    def _match_list(self, have: Any, saved: dict[Any, Any], path: Path, everything: bool) -> Apply:
        count = max(saved) + 1
        if _needs_data(have[count:]):
            raise self._refuse((*path, count), f"holds only {count} entries in that list")
        places = [*have, *[None] * count]
        parts = [
            self._match(places[i], saved.get(i, {}), (*path, i), everything) for i in range(count)
        ]
        return lambda: [apply() for apply in parts]

    def _match_dict(self, have: Any, saved: dict[Any, Any], path: Path, everything: bool) -> Apply:
        is_numbered = bool(path) and path in self._numbered
        keys = {str(key): key for key in have}
        gone = [key for name, key in keys.items() if name not in saved]
        for key in gone:
            if is_numbered and not _holds(have[key], is_stateful):
                continue  # such as the primed state of a parameter that never had a gradient
            # An option that a later release of a library has added keeps its present value.
            is_option = everything or "param_groups" in path
            if _needs_data(have[key]) or not (is_option or _is_empty(have[key])):
                raise self._refuse((*path, key), f"has only {_some(saved)} there")

        everything = everything or is_numbered or not have
        parts: dict[Any, Apply] = {}
        for name, part in saved.items():
            is_value = isinstance(part, str) and not self._is_tensor(part)
            if name in keys or everything or (path and is_value):
                is_number = path in self._numbered and name.removeprefix("-").isdecimal()
                key = keys.get(name, int(name) if is_number else name)
                own = have[key] if name in keys else None
                parts[key] = self._match(own, part, (*path, name), everything)

        def fill() -> Any:
            filled = have if isinstance(have, MutableMapping) else dict(have)
            for key in gone if is_numbered else ():
                del filled[key]
            for key, apply in parts.items():
                filled[key] = apply()
            return filled

        return fill

    def _is_tensor(self, name: str) -> bool:
        return isinstance(self._described[name], TensorStorageMetadata)

    def _match_object(self, have: Any, saved: Saved, path: Path) -> Apply:
        state = have.state_dict()
        if isinstance(have, torch.optim.Optimizer) and isinstance(saved, dict) and "state" in state:
            state["state"] = self._with_sharded_state(have, state["state"], saved.get("state", {}))
        apply = self._match(state, saved, path, everything=True)

        def load() -> Any:
            have.load_state_dict(apply())
            return have

        return load

    def _with_sharded_state(
        self, optimizer: torch.optim.Optimizer, state: dict[int, Any], saved: Any
    ) -> dict[int, Any]:
        """Places that are split like their parameters, so that no host reads all of the state."""
        state = dict(state)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for i, param in enumerate(params):
            if i in state or not (is_xla(param) and _engine.sharding_of(param)):
                continue
            names = {key: it for key, it in saved.get(str(i), {}).items() if isinstance(it, str)}
            state[i] = {
                key: torch.empty_like(param, dtype=it.properties.dtype)
                for key, it in ((key, self._described[name]) for key, name in names.items())
                if isinstance(it, TensorStorageMetadata) and it.size == param.shape and param.dim()
            }
        return state


def _some(names: Iterable[Any]) -> str:
    listed = [str(name) for name in names]
    return ", ".join(listed[:5] + ["..."] * (len(listed) > 5)) or "an empty dict"
