"""A dry run saves into its sandbox, but spends no memory or disk on large sets of placeholders."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from podling import _engine
from podling.checkpoint import torch_save
from podling.dry_run.journal import Journal
from podling.integrations.import_hooks import on_import
from podling.runtime.devices import is_xla
from podling_host.storage import urls

_MOST_WRITTEN_BYTES = 256 << 20


def _device_bytes(data: Any) -> int:
    def size(leaf: Any) -> int:
        if isinstance(leaf, torch.nn.Module | torch.optim.Optimizer):
            return _device_bytes(leaf.state_dict())
        return leaf.numel() * leaf.element_size() if is_xla(leaf) else 0

    return sum(map(size, tree_leaves(data)))


def _is_large(data: Any) -> bool:
    return _device_bytes(data) > _MOST_WRITTEN_BYTES


def _is_named(destination: Any) -> bool:
    return isinstance(destination, str | os.PathLike)


class Saves:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def install(self) -> None:
        torch.save = torch.serialization.save = self._with_holes(torch.save)
        torch_save.save = functools.partial(self._save_file, torch_save.save)
        # These work with the other processes of a job, which a dry run lacks.
        on_import("torch_xla.utils.serialization", self._change_serialization)
        on_import("podling.checkpoint.manager", self._change_manager)

    def _skip(self, url: urls.Url) -> None:
        _engine.flush()  # as saving would
        self._journal.add("skipped", path=urls.normalize(url))

    def _with_holes(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def save(obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
            if not ((_is_named(f) or hasattr(f, "seek")) and _is_large(obj)):
                return original(obj, f, *args, **kwargs)
            _engine.flush()
            with torch.serialization.skip_data():  # a sparse file, which loads as zeros
                original(obj, f, *args, **kwargs)

        return save

    def _save_file(self, original: Callable[..., None], data: Any, file_or_path: Any) -> None:
        if _is_named(file_or_path) and not urls.is_local(file_or_path):
            self._skip(file_or_path)
        elif _is_named(file_or_path) and _is_large(data):
            torch.save(data, urls.normalize(file_or_path))
        else:
            original(data, file_or_path)

    def _change_serialization(self, module: Any) -> None:
        module.save = lambda data, path, *_, **__: self._skip(path)

    def _change_manager(self, module: Any) -> None:
        def save(manager: Any, step: int, state_dict: Any, force: bool = False) -> bool:
            if force or step % manager.save_interval == 0:
                self._skip(manager.base_path)
            return False

        module.CheckpointManager.save = module.CheckpointManager.save_async = save
