"""A folder with a checkpoint for each step: which are whole, and what may be deleted."""

import contextlib
import logging
import os
import re
import secrets
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from podling.checkpoint import files
from podling.checkpoint.lease import Lease
from podling_host.storage import urls

T = TypeVar("T")

_log = logging.getLogger("podling.checkpoints")

_STEP = re.compile(r"0|[1-9][0-9]*")
# With the names under which `urls` writes a local file until it is whole.
_DATA = r"__(?P<attempt>[0-9a-f]{16})_[0-9]+_[0-9]+\.distcp"
_OURS = re.compile(rf"\.?{_DATA}(\.\w+\.partial)?|\.\.[\w-]+\.\w+\.partial")

# Empty files in a step that the live run does not continue.
_ROLLED_BACK, _EARLIER_RUN = ".rolled-back", ".earlier-run"
_MARKS = {_ROLLED_BACK, _EARLIER_RUN}

_open: weakref.WeakValueDictionary[str, "Folder"] = weakref.WeakValueDictionary()


def new_attempt() -> str:
    """Names the files of one try at saving, so that no two tries ever share a file."""
    return secrets.token_hex(8)


@contextlib.contextmanager
def _cleaning_up() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        _log.warning("Old checkpoint files could not be removed: %s", error)


class Folder:
    def __init__(self, url: str) -> None:
        self.url = url
        self.is_swept = False
        self.restored: set[int] = set()  # since the last save
        self._has_saved = False
        self._lease: Lease | None = None

    @staticmethod
    def at(path: urls.Url) -> "Folder":
        """The managers of a process are one job, and share it."""
        url = urls.normalize(path)
        return _open.setdefault(url, Folder(url))

    def of(self, step: int) -> str:
        return urls.join(self.url, str(step))

    def _for_each_step(self, action: Callable[[int], T]) -> dict[int, T]:
        folders = [name for name, it in urls.children(self.url).items() if it["type"] != "file"]
        steps = sorted(int(name) for name in folders if _STEP.fullmatch(name))
        with ThreadPoolExecutor(8, "podling-checkpoint-files") as pool:
            return dict(zip(steps, pool.map(action, steps), strict=True))

    def _marks(self) -> dict[int, set[str]]:
        """Of each step whose checkpoint is whole."""
        listings = self._for_each_step(lambda step: urls.children(self.of(step)).keys())
        return {step: names & _MARKS for step, names in listings.items() if files.INDEX in names}

    def live_steps(self) -> list[int]:
        return [step for step, marks in self._marks().items() if not marks]

    def claim(self) -> None:
        """Before anything is written or removed. It raises if another job is saving here."""
        if not (self._lease and self._lease.is_held()):
            self._lease = Lease(self.url)
            self.is_swept = self._has_saved = False
        if not self.is_swept:  # listing every step at each save would be slow and dear
            with _cleaning_up():
                urls.remove_partial_files(self.url)
                self._for_each_step(self.sweep)
            self.is_swept = True

    def require_files(self, step: int, records: list[files.Record]) -> None:
        if not (self._lease and self._lease.is_held()):
            raise OSError(
                f"CheckpointManager: {self.url} was emptied during this save, or another job has "
                "taken it over while this one did not answer. Let one job at a time save there."
            )
        found = urls.children(self.of(step))
        for record in records:
            if found.get(record.file, {}).get("size", 0) < record.offset + record.length:
                raise OSError(
                    f"{self.of(step)}/{record.file} was written, but the first host does not see "
                    "it. All hosts must share the folder. On a pod, give a gs:// URL, because each "
                    "host has a disk of its own."
                )

    def _remove(self, step: int, names: list[str]) -> None:
        for name in names:
            urls.remove(urls.join(self.of(step), name))
        if urls.is_local(self.url):
            with contextlib.suppress(OSError):  # unless it is empty
                os.rmdir(self.of(step))

    def discard(self, step: int, attempt: str) -> None:
        with _cleaning_up():
            self._remove(step, [it for it in urls.children(self.of(step)) if attempt in it])

    def sweep(self, step: int) -> None:
        """Remove the files of failed and replaced saves."""
        with _cleaning_up():
            names = urls.children(self.of(step)).keys()
            attempts = {name: it["attempt"] for name in names if (it := _OURS.fullmatch(name))}
            unused = set(attempts)
            if files.INDEX not in names:
                unused |= names & _MARKS
            elif unused:
                # A whole checkpoint beside the files of one attempt is that attempt.
                has_foreign = any(name.endswith(".distcp") for name in names - unused)
                if len(set(attempts.values())) == 1 and not has_foreign:
                    return
                unused -= files.Checkpoint(self.of(step)).files
            self._remove(step, sorted(unused))

    def follow(self, step: int) -> None:
        """Once `step` is whole. If the run has gone back to get there, set aside what it left."""
        self._remove(step, sorted(urls.children(self.of(step)).keys() & _MARKS))
        if self.restored or not self._has_saved:
            others = [it for it in self.live_steps() if it != step]
            if others and others[-1] > step:
                start = max((it for it in self.restored if it <= step), default=step)
                self._set_aside([it for it in others if it > start], step)
        self.restored, self._has_saved = set(), True

    def _set_aside(self, steps: list[int], saved: int) -> None:
        # The highest last, so that a kill meanwhile leaves the same step to resume from.
        for step in steps:
            mark = _ROLLED_BACK if self.restored else _EARLIER_RUN
            urls.write(urls.join(self.of(step), mark), b"")
        _log.warning(
            "Step %d in %s does not continue steps %s, so all_steps() now leaves those out.",
            *(saved, self.url, steps),
        )

    def keep(self, count: int, newest: int) -> None:
        """Remove the steps that were rolled back, then the lowest, until `count` are left. A run
        that has restored nothing may be a mistake, so it removes none that are ahead of it."""
        with _cleaning_up():
            marks = self._marks()
            others = [step for step in marks if step != newest and _EARLIER_RUN not in marks[step]]
            others.sort(key=lambda step: not marks[step])
            for step in others[: max(0, len(others) + 1 - count)]:
                data = [name for name in urls.children(self.of(step)) if name.endswith(".distcp")]
                # The index first, so that it is never partial.
                self._remove(step, [files.INDEX, *data, *marks[step]])
