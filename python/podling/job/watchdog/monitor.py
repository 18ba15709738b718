"""The threads that watch the job from one of its processes."""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import torch.distributed as dist

from podling import _engine
from podling.job import job, network, shutdown
from podling.job.messages import await_readers
from podling.job.watchdog.detector import CollectiveLaunch, HangDetector, JobError, Replica
from podling.job.watchdog.device_status import DeviceStatus
from podling.job.watchdog.membership import Member, list_members
from podling_host.base import supervisor

_INTERVAL = 0.5
_SHORT_INTERVAL = 0.02
_MISSED_BEATS = 1.2  # seconds
# So that whoever supervises sees the process at fault end first.
_SECONDS_TO_LINGER = 5

# Set in the processes of `launch`, whose caller raises the error that it finds there.
error_file: Path | None = None


class _TimedStore:
    """Counts the seconds of the call in progress. A round of calls is no measure of the store:
    each must win the GIL back, which on a loaded machine adds up to any timeout."""

    def __init__(self, store: dist.Store) -> None:
        self._store, self.is_in_call, self.seconds = store, False, 0.0

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any) -> Any:
            self.seconds, self.is_in_call = 0.0, True
            try:
                return getattr(self._store, name)(*arguments)
            finally:
                self.is_in_call = False

        return call


class Monitor:
    def __init__(self, members: list[Member], listener: socket.socket) -> None:
        self.pid = os.getpid()
        self._members, self._own = members, members[job.process().rank]
        self._listener, self._timeout = listener, network.timeout()
        self._detector = HangDetector(self._timeout, network.stall_timeout(), self._warn)
        self._status = DeviceStatus()
        self.waiting = self._status.waiting
        self._store: Any = _TimedStore(dist.PrefixStore("watch", job.current().connect()))
        self._heartbeat = _engine.Heartbeat(job.current().connect(), f"watch/beat/{self._own.rank}")

        # It stands still while this process does, so that it never blames others for that.
        self._clock = 0.0
        self._beats = {member.rank: (b"", 0.0) for member in members}
        self._changed = threading.Condition()
        self._agreed = self._admitting = 0
        self._is_over = False
        self._own_failure: str | None = None
        self._error: str | None = None
        self._wake = threading.Event()
        for work in (self._poll, self._keep_time):
            threading.Thread(target=work, name="podling-watchdog", daemon=True).start()

    def admit(self, _device: int, launch: int) -> None:
        """Return once all are known to run the same program."""
        with self._changed:
            self._admitting += 1
            self._wake.set()
            self._changed.wait_for(lambda: self._agreed >= launch or self._is_over)
            self._admitting -= 1

    def leave(self) -> None:
        """Return once all have finished, or cannot."""
        with self._changed:
            self._status.has_finished = True
            self._wake.set()
            self._changed.wait_for(lambda: self._is_over)
        self._heartbeat.stop()
        if self._error:
            shutdown.abandon_job()
        with contextlib.suppress(RuntimeError):  # if the store has gone
            _engine.disconnect_replicas()

    def await_error(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._error, seconds)
            # With one, the process ends meanwhile.
            self._changed.wait_for(lambda: not self._error, 2 * _SECONDS_TO_LINGER)

    def report_failure(self, error: BaseException) -> None:
        summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        with self._changed:
            self._own_failure = f"{self._own} has failed: {summary[:300]}"
            self._wake.set()
            self._changed.wait_for(lambda: self._is_over, 2)

    @staticmethod
    def _warn(text: str) -> None:
        print(f"podling: warning: {text}", file=sys.stderr, flush=True)

    def _end(self, error: str | None = None, has_culprit: bool = True, fails: bool = False) -> None:
        with self._changed:
            if self._is_over or self._error:
                return
            self._error = error = None if self._own_failure else error
            # One that is leaving keeps its own exit status, unless its results are wrong.
            stays = error is not None and (fails or not self._status.has_finished)
            self._is_over = not stays
            self._changed.notify_all()
        if error is None:
            return
        if has_culprit and stays:
            supervisor.tell(follows=True)
        if error_file is None:
            print(f"podling: error: {error}", file=sys.stderr, flush=True)
        if stays:
            if has_culprit and (error_file or supervisor.exists()):
                time.sleep(_SECONDS_TO_LINGER)
            if error_file:
                error_file.write_text(error)
            shutdown.leave_now(1)

    def _silence(self, members: list[Member]) -> str:
        return (
            f"{list_members(members)} has not answered {self._own} for {self._timeout} s "
            "(PODLING_TIMEOUT): it is frozen, or they are cut off from each other."
        )

    def _keep_time(self) -> None:
        self._listener.settimeout(_INTERVAL)
        while not self._is_over:
            start = time.monotonic()
            with contextlib.suppress(OSError):
                self._listener.accept()[0].close()
            passed = min(time.monotonic() - start, 2 * _INTERVAL)
            self._clock += passed
            self._store.seconds += passed
            # Between calls it is this process that keeps the others waiting.
            extra = 0 if self._store.is_in_call else self._detector.stall_timeout
            if self._store.seconds > self._timeout + extra:
                self._end(self._silence(self._members[:1]))

    def _lost(self, members: list[Member]) -> str | None:
        """What is wrong with those whose heartbeats have stopped."""
        keys = [f"beat/{member.rank}" for member in members]
        beats = self._store.multi_get(keys) if self._store.check(keys) else [b""] * len(keys)
        silent = []
        for member, beat in zip(members, beats, strict=True):
            if beat != self._beats[member.rank][0]:
                self._beats[member.rank] = beat, self._clock
            seconds = self._clock - self._beats[member.rank][1]
            if seconds > _MISSED_BEATS and member.is_gone():
                return f"{member} has died."
            if seconds > self._timeout:
                silent.append(member)
        return self._silence(silent) if silent else None

    def _review(self) -> None:
        members = self._members
        keys = [f"status/{member.rank}" for member in members]
        if not self._store.check(keys):
            return
        # Read first, so that the statuses of those that have finished are their last.
        finished = self._store.add("finished", 0)
        replicas = [
            Replica(member, **{**it, "latest": [CollectiveLaunch(*run) for run in it["latest"]]})
            for member, text in zip(members, self._store.multi_get(keys), strict=True)
            for it in json.loads(text)
        ]
        self._detector.review(replicas, self._clock)
        self._store.set("agreed", str(self._detector.agreed))
        if finished == len(members):
            self._announce(None, False)

    def _announce(self, error: str | None, has_culprit: bool, fails: bool = False) -> None:
        self._store.compare_set("outcome", "", json.dumps([error, has_culprit, fails]))

    def _exchange(self) -> None:
        members, is_first = self._members, self._own.rank == 0
        _engine.offer_if_idle()
        statuses = self._status.take(self._agreed)
        self._store.set(f"status/{self._own.rank}", json.dumps(statuses))
        if self._own_failure:
            self._announce(self._own_failure, True)
        elif lost := self._lost(members[1:] if is_first else members[:1]):
            self._announce(lost, True)
        elif is_first:
            try:
                self._review()
            except JobError as error:
                self._announce(str(error), error.has_culprit, error.fails)

    def _poll(self) -> None:
        is_first, is_counted, waited = self._own.rank == 0, False, 0.0
        try:
            while not self._is_over:
                has_finished = self._status.has_finished
                self._exchange()
                if has_finished and not is_counted:
                    is_counted = bool(self._store.add("finished", 1))
                if self._store.check(["outcome"]):
                    outcome = json.loads(self._store.get("outcome"))
                    seconds = 3 * _INTERVAL + (self._timeout if outcome[0] is None else 0)
                    await_readers(self._store, len(self._members), seconds * is_first)
                    return self._end(*outcome)
                agreed = self._store.add("agreed", 0)
                with self._changed:
                    is_urgent = self._admitting or has_finished
                    self._agreed = agreed
                    self._changed.notify_all()
                # Quick while something waits for the answer, unless that goes on for long.
                pause = min(_INTERVAL, _SHORT_INTERVAL + waited / 10) if is_urgent else _INTERVAL
                waited = waited + pause if is_urgent else 0
                if self._wake.wait(pause):
                    self._wake.clear()
        except dist.DistError:
            self._end(f"{self._members[0]} has died, and the job's store with it.")
