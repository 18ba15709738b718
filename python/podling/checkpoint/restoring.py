"""One restore: all that is needed is checked and read first, and only then is anything changed."""

import contextlib
import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from podling import _engine
from podling.checkpoint import shards, structure
from podling.checkpoint.files import Checkpoint
from podling.checkpoint.structure import Path, Tree, dotted, is_stateful
from podling.job import unpickling
from podling.runtime.devices import is_xla

# Puts what was read in its place, and returns the restored value.
Apply = Callable[[], Any]


def _holds(value: Any, test: Callable[[Any], bool]) -> bool:
    return any(map(test, structure.walk(value)))


def _needs_data(value: Any) -> bool:
    return _holds(value, lambda it: torch.is_tensor(it) or is_stateful(it))


def _is_layer(value: Any) -> bool:
    return isinstance(value, torch.nn.Parameter) or is_stateful(value)


def _is_empty(value: Any) -> bool:
    return isinstance(value, Mapping) and not value


def _some(names: Iterable[Any]) -> str:
    listed = [str(name) for name in names]
    return ", ".join(listed[:5] + ["..."] * (len(listed) > 5)) or "an empty dict"


class Restore:
    """`read` and `validate` may raise, and `undo` takes back what they did. `apply` ends it."""

    def __init__(self, checkpoint: Checkpoint, tree: Any, state: Mapping[Any, Any]) -> None:
        self._checkpoint = checkpoint
        self._described = checkpoint.metadata.state_dict_metadata
        self._loader = unpickling.Loader()
        self._shard_loaders: dict[str, shards.ShardLoader] = {}
        self._values: dict[str, Any] = {}  # also the tensors that `state` has no place for
        self._objects: set[Path] = set()
        self._checks: list[Callable[[], None]] = []
        self._early_loads: list[Callable[[], None]] = []
        self._undoing = contextlib.ExitStack()
        self.undo = self._undoing.close
        self._allow_classes_in(state)
        self.apply = self._match_dict(state, tree, (), everything=False)

    def _allow_classes_in(self, state: Any) -> None:
        for part in structure.walk(state):
            if isinstance(part, Mapping):
                self._loader.allow_classes_in(list(part), is_stateful)
            elif type(part) not in (list, str, int, float) and not torch.is_tensor(part):
                self._loader.allow_classes_in(part, is_stateful)

    @contextlib.contextmanager
    def _unpickling(self, name: str) -> Iterator[None]:
        try:
            yield
        except unpickling.NotAllowedError as error:
            raise ValueError(
                f"CheckpointManager.restore: {name} in {self._checkpoint.folder} is not loaded, "
                f"because {error}, which could run code. If you trust the checkpoint, give that to "
                "torch.serialization.add_safe_globals first."
            ) from None

    def read(self, threads: int) -> None:
        reads = create_default_local_load_plan(self._values, self._checkpoint.metadata).items
        reads += [read for loader in self._shard_loaders.values() for read in loader.reads]
        self._checkpoint.read(reads, self._deliver, threads)

    def validate(self) -> None:
        """All that can refuse does so here, before any tensor is overwritten."""
        for action in (*self._checks, *self._early_loads):
            action()

    def _deliver(self, read: ReadItem, content: Any) -> None:
        name = read.dest_index.fqn
        if read.type == LoadItemType.BYTE_IO:
            with self._unpickling(name):
                self._values[name] = self._loader.value(content)
            return
        part = shards.box(content.detach(), read.storage_offsets, read)
        if name in self._shard_loaders:
            self._shard_loaders[name].region(read).copy_(part)
        else:
            shards.box(self._values[name], read.dest_offsets, read).copy_(part)

    def _refuse(self, path: Path, why: str) -> ValueError:
        return ValueError(
            f"CheckpointManager.restore: the state dict has {dotted(path)}, but "
            f"{self._checkpoint.folder} {why}. Leave it out, or restore into {{}} to see what is "
            "there."
        )

    def _of_another_model(self, path: Path, has: str) -> ValueError:
        return ValueError(
            f"CheckpointManager.restore: {self._checkpoint.folder} is of another model: its "
            f"{dotted(path)} has {has}. Build it as it was then. To take only some tensors, name "
            "them in a plain dict, such as dict(model.state_dict())."
        )

    def _match(self, have: Any, saved: Tree | None, path: Path, everything: bool) -> Apply:
        """With `everything`, saved entries that `have` lacks are added to it."""
        if saved is None:
            ranks = list(self._checkpoint.trees)
            raise ValueError(
                f"CheckpointManager.restore: {dotted(path)} differed between the {len(ranks)} "
                f"ranks that saved {self._checkpoint.folder}, and this job's ranks are not theirs. "
                f"Restore it as it was saved, leave it out, or pass rank={ranks[0]} to take all "
                "from that rank."
            )
        if is_stateful(have):
            return self._match_object(have, saved, path)
        if isinstance(saved, str):
            return self._match_entry(have, saved, path)
        is_list = isinstance(saved, list)
        if not isinstance(have, list if is_list else Mapping):
            if _needs_data(have):
                raise self._refuse(path, f"holds a {'list' if is_list else 'dict'} there")
            have = [] if is_list else {}
        if isinstance(saved, list):
            return self._match_list(have, saved, path, everything)
        return self._match_dict(have, saved, path, everything)

    def _match_entry(self, have: Any, name: str, path: Path) -> Apply:
        saved = self._described[name]
        is_dense = shards.is_plain(have) or shards.is_dtensor(have)
        if not (isinstance(saved, TensorStorageMetadata) and is_dense):
            if _needs_data(have):
                raise self._refuse(path, "holds another kind of value there")
            self._values[name] = None
            if isinstance(saved, TensorStorageMetadata):
                dtype = saved.properties.dtype
                self._values[name] = torch.empty(saved.size, dtype=dtype, device="cpu")
            if path[-3::2] == ("param_groups", "params") and have:
                self._checks.append(lambda: self._require_length(have, self._values[name], path))
            return lambda: self._values[name]
        self._shard_loaders[name] = shards.ShardLoader(name, have, saved)

        def fill() -> torch.Tensor:
            self._shard_loaders.pop(name).upload()
            return have

        return fill

    def _require_length(self, have: list[Any], saved: list[Any], path: Path) -> None:
        if len(have) != len(saved):
            raise self._of_another_model(path, f"{len(saved)} entries, not {len(have)}")

    def _match_list(self, have: Any, saved: list[Any], path: Path, everything: bool) -> Apply:
        count = len(saved)
        if _needs_data(have[count:]):
            raise self._refuse((*path, count), f"holds only {count} entries in that list")
        if have and (path[-1] == "param_groups" or _holds(have, _is_layer)):
            self._require_length(have, saved, path)
        places = [*have, *[None] * count]
        parts = [self._match(places[i], it, (*path, i), everything) for i, it in enumerate(saved)]
        return lambda: [apply() for apply in parts]

    def _keys(self, have: Any, saved: dict[str, Any], path: Path) -> dict[str, Any]:
        """The key for each label."""
        keys = {}
        for label, (key, _) in saved.items():
            if isinstance(key, bytes):
                with self._unpickling(f"the key of {dotted((*path, label))}"):
                    keys[label] = self._loader.key(key)
            else:
                keys[label] = label if key is None else key
        # PyTorch's checkpoints and those of version 1 know most keys only by their text.
        known = set(keys.values())
        by_text = {str(key): key for key in have if key not in known}
        return {it: key if key in have else by_text.get(it, key) for it, key in keys.items()}

    def _match_dict(self, have: Any, saved: dict[str, Any], path: Path, everything: bool) -> Apply:
        keys = self._keys(have, saved, path)
        # Its keys come and go as a run proceeds, as in an optimizer's state.
        is_table = bool(path) and (not saved or any(key is not None for key, _ in saved.values()))
        # What a module's state_dict() returns. A plain dict may be a choice of some tensors.
        is_model = isinstance(have, OrderedDict) and hasattr(have, "_metadata") and bool(have)
        if is_model and (extra := [label for label, key in keys.items() if key not in have]):
            raise self._of_another_model(path or ("state",), f"{_some(extra)} too")

        known, stale = set(keys.values()), []
        for key in (it for it in have if it not in known):
            # An option that a later release of a library has added keeps its present value.
            is_option = path in self._objects or "param_groups" in path
            if is_table and not is_model and not _holds(have[key], _is_layer):
                stale.append(key)  # such as the primed state of a parameter that had no gradient
            elif _needs_data(have[key]) or not (is_option or everything or _is_empty(have[key])):
                raise self._refuse((*path, key), f"has only {_some(saved)} there")
            elif everything and not is_option:
                stale.append(key)

        everything = everything or is_table or not have
        parts: dict[Any, Apply] = {}
        for label, (_, part) in saved.items():
            key = keys[label]
            is_value = part is None or (isinstance(part, str) and not self._is_tensor(part))
            if key in have or everything or (path and is_value):
                parts[key] = self._match(have.get(key), part, (*path, label), everything)

        def fill() -> Any:
            filled = have if isinstance(have, MutableMapping) else dict(have)
            for key in list(filled) if is_table else stale:  # a table gets the saved order too
                del filled[key]
            for key, apply in parts.items():
                filled[key] = apply()
            return filled

        return fill

    def _is_tensor(self, name: str) -> bool:
        return isinstance(self._described[name], TensorStorageMetadata)

    def _match_object(self, have: Any, saved: Tree, path: Path) -> Apply:
        state = have.state_dict()
        self._objects.add(path)
        self._allow_classes_in(state)
        if isinstance(have, torch.nn.Module) and isinstance(saved, dict):
            return self._match_module(have, state, saved, path)
        if isinstance(have, torch.optim.Optimizer) and isinstance(saved, dict) and "state" in state:
            saved_state = saved.get("state", (None, {}))[1] or {}
            state["state"] = self._with_sharded_state(have, state["state"], saved_state)
        apply = self._match(state, saved, path, everything=True)

        def load() -> Any:
            have.load_state_dict(apply())
            return have

        if _needs_data(state):
            return load

        def load_early() -> None:
            self._undoing.callback(have.load_state_dict, copy.deepcopy(state))
            load()

        # A dataset or a schedule may refuse, and is cheap to put back.
        self._early_loads.append(load_early)
        return lambda: have

    def _match_module(
        self, module: torch.nn.Module, state: Any, saved: dict[str, Any], path: Path
    ) -> Apply:
        extra = {label: part for label, part in saved.items() if label not in state}
        if extra and (missing := [name for name in state if name not in saved]):
            raise self._of_another_model(path, f"{_some(extra)} in place of {_some(missing)}")
        known = {label: part for label, part in saved.items() if label in state}
        apply = self._match_dict(state, known, path, everything=True)
        apply_extra = self._match_dict({}, extra, path, everything=True)
        added: dict[Any, Any] = {}

        def offer_extra() -> None:
            # Only the module knows whether it takes them. Its own tensors stay what they are.
            added.update(apply_extra())
            (trial := module.state_dict()).update(added)
            try:
                module.load_state_dict(trial)
            except RuntimeError as error:
                raise self._of_another_model(path, f"{_some(extra)} too") from error

        def load() -> torch.nn.Module:
            (filled := apply()).update(added)
            module.load_state_dict(filled)
            return module

        if extra:
            self._checks.append(offer_extra)
        return load

    def _with_sharded_state(
        self, optimizer: torch.optim.Optimizer, state: dict[int, Any], saved: Any
    ) -> dict[int, Any]:
        """Places that are split like their parameters, so that no host reads all of the state."""
        state = dict(state)
        params = [param for group in optimizer.param_groups for param in group["params"]]
        for i, param in enumerate(params):
            is_split = shards.is_dtensor(param) or (is_xla(param) and _engine.sharding_of(param))
            if i in state or not is_split:
                continue
            parts = saved.get(str(i), (None, {}))[1] or {}
            names = {key: it for key, (_, it) in parts.items() if isinstance(it, str)}
            state[i] = {
                key: torch.empty_like(param, dtype=it.properties.dtype)
                for key, it in ((key, self._described[name]) for key, name in names.items())
                if isinstance(it, TensorStorageMetadata) and it.size == param.shape and param.dim()
            }
        return state
