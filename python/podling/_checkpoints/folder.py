"""A folder with a checkpoint for each step: which are whole, and what may be deleted."""

import contextlib
import logging
import os
import re
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from podling import _urls
from podling._checkpoints import files

T = TypeVar("T")

_log = logging.getLogger("podling.checkpoints")

_STEP = re.compile(r"0|[1-9][0-9]*")
# With the names under which _urls writes a local file until it is whole.
_DATA = r"__(?P<attempt>[0-9a-f]{16})_[0-9]+_[0-9]+\.distcp"
_OURS = re.compile(rf"\.?{_DATA}(\.\w+\.partial)?|\.\.metadata\.\w+\.partial")


def new_attempt() -> str:
    """Names the files of one try at saving, so that no two tries ever share a file."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def _tidying() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        _log.warning("Old checkpoint files could not be removed: %s", error)


class Folder:
    def __init__(self, url: _urls.Url) -> None:
        self.url = _urls.normalize(url)
        self.is_swept = False

    def of(self, step: int) -> str:
        return _urls.join(self.url, str(step))

    def _for_each_step(self, action: Callable[[int], T]) -> dict[int, T]:
        found = _urls.children(self.url).items()
        steps = sorted(int(name) for name, it in found if _STEP.fullmatch(name) and _is_folder(it))
        with ThreadPoolExecutor(8, "podling-checkpoint-files") as pool:
            return dict(zip(steps, pool.map(action, steps), strict=True))

    def whole_steps(self) -> list[int]:
        has_index = self._for_each_step(lambda it: _urls.exists(f"{self.of(it)}/{files.INDEX}"))
        return [step for step, is_whole in has_index.items() if is_whole]

    def require_files(self, step: int, records: list[files.Record]) -> None:
        found = _urls.children(self.of(step))
        for record in records:
            if found.get(record.file, {}).get("size", 0) < record.offset + record.length:
                raise OSError(
                    f"{self.of(step)}/{record.file} was written, but the first host does not see "
                    "it. All hosts must share the folder, and no other job may save to it. On a "
                    "pod, give a gs:// URL, because each host has a disk of its own."
                )

    def _remove(self, step: int, names: list[str]) -> None:
        for name in names:
            _urls.remove(_urls.join(self.of(step), name))

    def _remove_if_empty(self, step: int) -> None:
        if _urls.is_local(self.url):
            with contextlib.suppress(OSError):
                os.rmdir(self.of(step))

    def sweep(self, step: int, running: str | None = None) -> None:
        """Remove the files of failed and replaced saves, but not those of the `running` one."""
        with _tidying():
            names = _urls.children(self.of(step))
            attempts = {name: it["attempt"] for name in names if (it := _OURS.fullmatch(name))}
            unused = {name for name, its in attempts.items() if not running or its != running}
            if files.INDEX in names and unused:
                # A whole checkpoint beside the files of one attempt is that attempt.
                has_foreign = any(name.endswith(".distcp") for name in names.keys() - attempts)
                if len({attempts[name] for name in unused}) == 1 and not has_foreign:
                    return
                unused -= files.Checkpoint(self.of(step)).files
            self._remove(step, sorted(unused))
            if unused and not running:
                self._remove_if_empty(step)

    def sweep_once(self, step: int, running: str) -> None:
        """What earlier runs have left. Listing every step at each save would be slow and dear."""
        if not self.is_swept:
            with _tidying():
                self._for_each_step(lambda it: self.sweep(it, running if it == step else None))
            self.is_swept = True

    def keep(self, count: int, newest: int) -> None:
        """Remove the lowest steps until `count` are left, of which `newest` is one."""
        with _tidying():
            others = [step for step in self.whole_steps() if step != newest]
            for step in others[: max(0, len(others) + 1 - count)]:
                data = [name for name in _urls.children(self.of(step)) if name.endswith(".distcp")]
                self._remove(step, [files.INDEX, *data])  # the index first, so it is never partial
                self._remove_if_empty(step)


def _is_folder(details: _urls.Details) -> bool:
    return details["type"] != "file"
