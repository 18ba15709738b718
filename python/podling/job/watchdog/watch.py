"""The threads that watch the job from one of its processes."""

import contextlib
import json
import os
import sys
import threading
import time
import traceback
from pathlib import Path

import torch.distributed as dist

from podling import _engine
from podling.job import job, shutdown
from podling.job.watchdog.device_status import Standings
from podling.job.watchdog.judge import Desertion, Divergence, Judge, Meeting, Replica, Verdict
from podling.job.watchdog.roster import Member, Roster, list_members
from podling_host.base import supervisor

_INTERVAL = 0.5
_HURRIED_INTERVAL = 0.02
_MISSED_BEATS = 1.2  # seconds
# So that whoever supervises sees the process at fault end first.
_SECONDS_TO_LINGER = 5

# Set in the processes of `launch`, whose caller raises the verdict that it finds there.
verdict_file: Path | None = None


class Watch:
    def __init__(self, roster: Roster) -> None:
        self.pid = os.getpid()
        self._roster, self._timeout = roster, job.timeout()
        self._judge = Judge(self._timeout, job.stall_timeout(), self._warn)
        self._standings = Standings()
        self.waiting = self._standings.waiting
        self._store = dist.PrefixStore("watch", job.connect())
        self._heart = _engine.Heartbeat(job.connect(), f"watch/beat/{roster.own.rank}")

        # It stands still while this process does, so that it never blames others for that.
        self._clock = self._last_answer = 0.0
        self._beats = {member.rank: (b"", 0.0) for member in roster.members}
        self._changed = threading.Condition()
        self._agreed = self._hurrying = 0
        self._is_over = False
        self._confession: str | None = None
        self._verdict: str | None = None
        self._wake = threading.Event()
        for work in (self._poll, self._keep_time):
            threading.Thread(target=work, name="podling-watchdog", daemon=True).start()

    def admit(self, _device: int, meeting: int) -> None:
        """Return once all are known to run the same program."""
        with self._changed:
            self._hurrying += 1
            self._wake.set()
            self._changed.wait_for(lambda: self._agreed >= meeting or self._is_over)
            self._hurrying -= 1

    def leave(self) -> None:
        """Return once all have finished, or cannot."""
        with self._changed:
            self._standings.has_finished = True
            self._wake.set()
            self._changed.wait_for(lambda: self._is_over)
        self._heart.stop()
        if self._verdict:
            shutdown.abandon_job()

    def await_verdict(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._verdict, seconds)
            # With one, the process ends meanwhile.
            self._changed.wait_for(lambda: not self._verdict, 2 * _SECONDS_TO_LINGER)

    def confess(self, error: BaseException) -> None:
        summary = traceback.format_exception_only(error)[-1].strip().partition("\n")[0]
        with self._changed:
            self._confession = f"{self._roster.own} has failed: {summary[:300]}"
            self._wake.set()
            self._changed.wait_for(lambda: self._is_over, 2)

    @staticmethod
    def _warn(text: str) -> None:
        print(f"podling: warning: {text}", file=sys.stderr, flush=True)

    def _end(
        self, verdict: str | None = None, has_culprit: bool = True, fails: bool = False
    ) -> None:
        with self._changed:
            if self._is_over or self._verdict:
                return
            self._verdict = verdict = None if self._confession else verdict
            # One that is leaving keeps its own exit status, unless its results are wrong.
            stays = verdict is not None and (fails or not self._standings.has_finished)
            self._is_over = not stays
            self._changed.notify_all()
        if verdict is None:
            return
        if has_culprit and stays:
            supervisor.tell(follows=True)
        if verdict_file is None:
            print(f"podling: error: {verdict}", file=sys.stderr, flush=True)
        if stays:
            if has_culprit and (verdict_file or supervisor.exists()):
                time.sleep(_SECONDS_TO_LINGER)
            if verdict_file:
                verdict_file.write_text(verdict)
            shutdown.leave_now(1)

    def _silence(self, members: list[Member]) -> str:
        return (
            f"{list_members(members)} has not answered {self._roster.own} for {self._timeout} s "
            "(PODLING_TIMEOUT): it is frozen, or they are cut off from each other."
        )

    def _keep_time(self) -> None:
        self._roster.listener.settimeout(_INTERVAL)
        while not self._is_over:
            start = time.monotonic()
            with contextlib.suppress(OSError):
                self._roster.listener.accept()[0].close()
            self._clock += min(time.monotonic() - start, 2 * _INTERVAL)
            if self._clock - self._last_answer > self._timeout:
                self._end(self._silence(self._roster.members[:1]))

    def _lost(self, members: list[Member]) -> str | None:
        """What is wrong with those whose hearts have stopped."""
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
        members = self._roster.members
        keys = [f"standing/{member.rank}" for member in members]
        if not self._store.check(keys):
            return
        # Read first, so that the standings of those that have finished are their last.
        finished = self._store.add("finished", 0)
        replicas = [
            Replica(member, **{**it, "latest": [Meeting(*met) for met in it["latest"]]})
            for member, text in zip(members, self._store.multi_get(keys), strict=True)
            for it in json.loads(text)
        ]
        self._judge.review(replicas, self._clock)
        self._store.set("agreed", str(self._judge.agreed))
        if finished == len(members):
            self._announce(None, False)

    def _announce(self, verdict: str | None, has_culprit: bool, fails: bool = False) -> None:
        self._store.compare_set("outcome", "", json.dumps([verdict, has_culprit, fails]))

    def _exchange(self) -> None:
        members, is_judge = self._roster.members, self._roster.own.rank == 0
        standings = self._standings.take(self._agreed)
        self._store.set(f"standing/{self._roster.own.rank}", json.dumps(standings))
        if self._confession:
            self._announce(self._confession, True)
        elif lost := self._lost(members[1:] if is_judge else members[:1]):
            self._announce(lost, True)
        elif is_judge:
            try:
                self._review()
            except Verdict as verdict:
                self._announce(
                    str(verdict), isinstance(verdict, Desertion), isinstance(verdict, Divergence)
                )

    def _let_all_read(self) -> None:
        """The store ends with the first host."""
        readers, deadline = self._store.add("read", 1), time.monotonic() + 3 * _INTERVAL
        is_complete = json.loads(self._store.get("outcome"))[0] is None
        deadline += self._timeout if is_complete else 0
        while self._roster.own.rank == 0 and readers < len(self._roster.members):
            if time.monotonic() > deadline:
                return
            time.sleep(_HURRIED_INTERVAL)
            readers = self._store.add("read", 0)

    def _poll(self) -> None:
        is_counted, waited = False, 0.0
        try:
            while not self._is_over:
                has_finished = self._standings.has_finished
                self._exchange()
                if has_finished and not is_counted:
                    is_counted = bool(self._store.add("finished", 1))
                if self._store.check(["outcome"]):
                    outcome = json.loads(self._store.get("outcome"))
                    with contextlib.suppress(dist.DistError):
                        self._let_all_read()
                    self._last_answer = self._clock
                    return self._end(*outcome)
                with self._changed:
                    is_urgent = self._hurrying or has_finished
                self._last_answer = self._clock
                self._agree(self._store.add("agreed", 0))
                # Quick while something waits for the answer, unless that goes on for long.
                pause = min(_INTERVAL, _HURRIED_INTERVAL + waited / 10) if is_urgent else _INTERVAL
                waited = waited + pause if is_urgent else 0
                if self._wake.wait(pause):
                    self._wake.clear()
        except dist.DistError:
            self._end(f"{self._roster.members[0]} has died, and the job's store with it.")

    def _agree(self, count: int) -> None:
        with self._changed:
            self._agreed = count
            self._changed.notify_all()
