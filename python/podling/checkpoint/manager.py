"""Checkpoints by step: when to save, the saves in the background, and restoring."""

import collections
import contextlib
import logging
import operator
import os
import threading
import weakref
from collections.abc import Mapping, MutableMapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch.distributed as dist

from podling.checkpoint import lease, structure, variants
from podling.checkpoint.coordinator import Coordinator
from podling.checkpoint.files import Checkpoint
from podling.checkpoint.folder import Folder
from podling.checkpoint.preemption import Preemption
from podling.checkpoint.restoring import Restore
from podling.checkpoint.saving import Save, require_same
from podling.checkpoint.snapshot import Snapshot
from podling.job import job, shutdown, termination
from podling.runtime.ranks import is_spmd
from podling_host.storage import urls

_log = logging.getLogger("podling.checkpoints")

# The saves whose outcome the program has not seen.
_unseen: set[Future[None]] = set()
_preemptions: weakref.WeakSet[Preemption] = weakref.WeakSet()


def _finish_saves() -> None:
    for preemption in list(_preemptions):
        preemption.stop_watching()
    failed = [future for future in list(_unseen) if future.exception()]
    lease.release_all()
    if failed:
        shutdown.leave_now(1)  # the error has been logged, and must not pass for success


# atexit would be too late: by then no thread pool takes work, and an upload needs some.
threading._register_atexit(_finish_saves)  # type: ignore[attr-defined]
shutdown.before_leaving_job(_finish_saves, first=True)
os.register_at_fork(after_in_child=_unseen.clear)
os.register_at_fork(after_in_child=_preemptions.clear)


def _whole_number(name: str, value: Any, least: int) -> int:
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise ValueError(
        f"CheckpointManager: expected a whole number of at least {least} for {name}, but got "
        f"{value!r}."
    )


class _Preempted(int):
    """`reached_preemption` is a method in PyTorch/XLA 2.9, and was a flag before."""

    manager: "CheckpointManager"

    def __call__(self, step: int) -> bool:
        if not self.manager._heeds_sigterm:
            raise AssertionError("reached_preemption needs chkpt_on_preemption=True.")
        return self.manager.should_save(step) and self.manager._is_preempted


class CheckpointManager:
    """Keeps a checkpoint for each step in `path`, a folder or URL that all hosts share.

    Every replica or host calls `save`, `save_async` and `restore` alike. A state dict nests
    tensors, Python values, and objects with `state_dict` and `load_state_dict`.
    """

    def __init__(
        self,
        path: urls.Url,
        save_interval: int,
        max_to_keep: int | None = 0,
        max_pending_async: int = 1,
        num_of_threads: int = 1,
        process_group: dist.ProcessGroup | None = None,
        chkpt_on_preemption: bool = True,
    ) -> None:
        if not os.fspath(path):
            raise ValueError("CheckpointManager: expected a folder or URL, but got an empty path.")
        self._folder = Folder.at(path)
        self.base_path = self._folder.url
        self.save_interval = _whole_number("save_interval", save_interval, 1)
        self.max_to_keep = _whole_number("max_to_keep", max_to_keep or 0, 0)
        self._is_preempted = False
        self._most_pending = _whole_number("max_pending_async", max_pending_async, 1)
        self._threads = _whole_number("num_of_threads", num_of_threads, 1)
        self._group = process_group
        self._heeds_sigterm = chkpt_on_preemption
        self._preemption: Preemption | None = None
        self._pending: collections.deque[Future[None]] = collections.deque()
        self._latest: tuple[int, Future[None]] | None = None
        self._background = ThreadPoolExecutor(1, "podling-checkpoints")
        if chkpt_on_preemption:
            termination.shield_loader_workers()

    @property
    def reached_preemption(self) -> _Preempted:
        answer = _Preempted(self._is_preempted)
        answer.manager = self
        return answer

    def all_steps(self) -> list[int]:
        """The steps whose checkpoints are whole, in rising order, but for those that the run
        has left behind by going back."""
        return self._folder.live_steps()

    def should_save(self, step: int) -> bool:
        """Whether the interval divides `step`, or the ranks have chosen it after SIGTERM."""
        step = _whole_number("step", step, 0)
        # Not earlier: until the first step, SIGTERM loses nothing and should end the process.
        if self._heeds_sigterm and self._preemption is None:
            coordinator = Coordinator(f"sigterm/{self.base_path}", self._group)
            manager = weakref.proxy(self)
            self._preemption = Preemption(coordinator, lambda it: manager._save_beside_loop(it))
            _preemptions.add(self._preemption)
            weakref.finalize(self, self._preemption.close)
        self._is_preempted = self._preemption is not None and self._preemption.is_due(step)
        return self._is_preempted or step % self.save_interval == 0

    def save(self, step: int, state_dict: Mapping[Any, Any], force: bool = False) -> bool:
        """Save if `should_save(step)` or `force`, and say whether it did. After SIGTERM it saves
        and raises SystemExit(143)."""
        saves = self._begin(step, state_dict, force, others=0)
        if saves:
            self.join()
        return saves

    def save_async(self, step: int, state_dict: Mapping[Any, Any], force: bool = False) -> bool:
        """As `save`, but it returns once the state is copied to the host. A failure is raised by
        a later save, or by `join`."""
        return self._begin(step, state_dict, force, others=self._most_pending - 1)

    def join(self) -> None:
        """Wait for the saves in the background, and raise what they have raised."""
        self._wait(leave=0)

    def restore(
        self, step: int, state_dict: MutableMapping[Any, Any], rank: int | None = None
    ) -> None:
        """Fill `state_dict` in place. An empty one gets everything, with tensors on the CPU.
        Each rank gets what it saved itself, or else what `rank` saved."""
        step = _whole_number("step", step, 0)
        structure.require_mapping("restore", state_dict)
        if self._preemption:
            self._preemption.forget()
        self.join()
        coordinator, restores = Coordinator("transfer", self._group), []
        target = f"restore {self._folder.of(step)}"
        coordinator.begin(
            "CheckpointManager.restore", lambda: target, lambda it: require_same("restore", it)
        )

        def read() -> None:
            checkpoint = self._open(step)
            restores.append(Restore(checkpoint, _tree(checkpoint, coordinator, rank), state_dict))
            restores[0].read(self._threads)

        coordinator.gather("read", read, lambda _: None)
        try:
            coordinator.gather("validate", restores[0].validate, lambda _: None)
        except BaseException:
            restores[0].undo()
            raise
        restores[0].apply()
        self._folder.restored.add(step)
        self._latest = None
        if self._preemption:
            self._preemption.rewind()

    def _open(self, step: int) -> Checkpoint:
        try:
            return Checkpoint(self._folder.of(step))
        except FileNotFoundError:
            raise FileNotFoundError(
                f"CheckpointManager.restore: {self.base_path} has no whole checkpoint of step "
                f"{step}. Its steps are {self.all_steps()}."
            ) from None

    def _wait(self, leave: int) -> None:
        # Only waiting raises, never a look at what is done, so all ranks raise in the same call.
        while len(self._pending) > leave:
            self._pending[0].exception()
            _unseen.discard(self._pending[0])
            self._pending.popleft().result()

    def _begin(self, step: int, state_dict: Mapping[Any, Any], force: bool, others: int) -> bool:
        structure.require_mapping("save", state_dict)
        if job.current().is_dry_run:
            if force or step % self.save_interval == 0:
                job.current().takes_over_save(self.base_path)
            return False
        saves = self.should_save(step) or force
        step = operator.index(step)
        if saves:
            self._start(step, state_dict, others)
        if self._preemption:
            self._preemption.remember(step, state_dict)
        return saves

    def _start(self, step: int, state_dict: Mapping[Any, Any], others: int) -> None:
        if self._preemption:
            self._preemption.forget()
        if not self._is_preempted:
            self._wait(leave=others)
        coordinator = Coordinator("transfer", self._group)
        future = self._submit(Save(coordinator, self._folder, step, state_dict))
        self._pending.append(future)
        _unseen.add(future)
        self._latest = step, future
        if self._preemption and self._is_preempted:
            while len(self._pending) > 1:
                with contextlib.suppress(Exception):  # it is logged, and no reason to lose this one
                    self._wait(leave=1)
            self.join()
            self._announce_exit(coordinator, step)
            self._preemption.finish()

    def _submit(self, save: Save) -> Future[None]:
        return self._background.submit(save.write, self._threads, self.max_to_keep)

    def _save_beside_loop(self, snapshot: Snapshot) -> None:
        coordinator = Coordinator(f"snapshot/{self.base_path}", self._group)
        step, latest = snapshot.step, self._latest
        if not latest or latest[0] != step or latest[1].exception():
            save = Save(coordinator, self._folder, step, snapshot.state, snapshot.require_unchanged)
            self._submit(save).result()
        self._is_preempted = True
        self._announce_exit(coordinator, step)

    def _announce_exit(self, coordinator: Coordinator, step: int) -> None:
        if coordinator.is_leader:
            _log.warning("SIGTERM: step %d is saved in %s. Exiting.", step, self.base_path)


def _tree(checkpoint: Checkpoint, coordinator: Coordinator, chosen: int | None) -> Any:
    savers = list(checkpoint.trees)
    if chosen is not None:
        if chosen not in savers:
            raise ValueError(
                f"CheckpointManager.restore: {checkpoint.folder} holds the state of ranks "
                f"{savers}, but got rank={chosen!r}."
            )
        return checkpoint.trees[chosen]
    is_alike = (len(savers), checkpoint.is_spmd) == (len(coordinator.members), is_spmd())
    own = savers[coordinator.members.index(coordinator.rank)] if is_alike else None
    return variants.view(checkpoint.trees, own)
