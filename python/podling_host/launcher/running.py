"""One command on all hosts, from its start until no process of it is left."""

import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from podling_host.launcher.agent_pool import LOST, AgentPool
from podling_host.launcher.console import Console
from podling_host.launcher.link import Message

# For a job that is asked to stop, and may want to save its state.
GRACE = 60
_GRACE_AFTER_FAILURE = 5
_SECONDS_TO_LEARN_CAUSE = 5
_SECONDS_TO_RECONNECT = 10
_TERMINATED = 128 + signal.SIGTERM
_OUT_OF_TIME = 124  # as timeout(1) exits


@dataclass(frozen=True)
class Failure:
    status: int
    summary: str
    host: int | None = None  # whose standard error explains it
    may_restart: bool = True


def out_of_time() -> Failure:
    return Failure(_OUT_OF_TIME, "the job has reached --max-hours", may_restart=False)


def _exit_failure(index: int, name: str, status: int) -> Failure:
    if status > 0:
        return Failure(status, f"{name} has failed with status {status}", index)
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    reason = f"signal {-status} ({signal.strsignal(-status)}){hint}"
    return Failure(128 - status, f"the command on {name} was ended by {reason}", index)


class Run:
    """`jobs` holds, for each host, what podling_host.launcher.agent.supervisor takes."""

    def __init__(self, agents: AgentPool, console: Console, jobs: list[dict[str, Any]]) -> None:
        self._agents, self._console, self._jobs = agents, console, jobs
        self._is_detached = jobs[0]["is_detached"]
        self._running = set(range(len(jobs)))
        self._offsets = [0] * len(jobs)
        self._failures: list[Failure] = []
        self._followers: set[int | None] = set()  # they have failed because another has
        self._awaited: dict[int, list[int]] = {}
        self._retry_at: dict[int, float] = {}

    def _name(self, index: int) -> str:
        return self._agents.hosts[index].name

    def _follow(self, index: int) -> None:
        mark, offset = self._jobs[index]["mark"], self._offsets[index]
        self._agents.links[index].send("follow", mark=mark, offset=offset, waits=True)

    def _start(self) -> None:
        self._console.begin(self._agents.hosts)
        for index, reply in enumerate(self._agents.ask("start", lambda i: {"job": self._jobs[i]})):
            self._offsets[index] = reply["offset"]
            if self._is_detached:
                self._follow(index)

    def _take(self, index: int, message: Message) -> None:
        self._console.show(index, message)
        kind = message["kind"]
        if kind == "note":
            self._followers |= {index} if message.get("follows") else set()
            self._awaited[index] = message.get("waits_for", self._awaited.get(index, []))
        if kind != "reply":
            self._offsets[index] = message.get("offset", self._offsets[index])
        if index not in self._running or kind not in ("exit", "end", "lost"):
            return
        if kind == "lost" and self._is_detached:
            if index not in self._retry_at:
                self._console.say(f"{self._agents.describe_loss(index, message)}; trying again")
            self._retry_at[index] = time.monotonic() + _SECONDS_TO_RECONNECT
            return
        self._running.remove(index)
        if kind == "lost":
            self._failures.append(Failure(LOST, self._agents.describe_loss(index, message)))
        elif kind == "end":
            self._failures.append(Failure(LOST, f"the job has vanished from {self._name(index)}"))
        elif message["status"] != 0:
            self._failures.append(_exit_failure(index, self._name(index), message["status"]))

    def _reconnect(self, is_preempted: Callable[[], bool]) -> None:
        """A detached job goes on while the launcher's own network is down."""
        away = [i for i in self._running if i not in self._agents.links]
        if due := [i for i in away if time.monotonic() > self._retry_at[i]]:
            if is_preempted():
                self._failures.append(Failure(LOST, "the hosts have been preempted"))
                return
            for index in due:
                self._agents.connect(index)
                self._follow(index)

    def _find_early_exit(self) -> None:
        for index in self._running if not self._failures else ():
            finished = set(range(len(self._jobs))) - self._running
            if gone := sorted(finished.intersection(self._awaited.get(index, []))):
                names = ", ".join(map(self._name, gone))
                summary = f"{names} has finished without joining, and {self._name(index)} waits"
                self._failures.append(Failure(1, f"{summary}. Run the same on every host"))

    def _cause(self) -> Failure | None:
        return next((it for it in self._failures if it.host not in self._followers), None)

    def _watch(self, deadline: float, is_preempted: Callable[[], bool]) -> Failure | None:
        while self._running and not self._failures:
            if time.time() > deadline:
                return out_of_time()
            if received := self._agents.receive():
                self._take(*received)
            self._reconnect(is_preempted)
            self._find_early_exit()
        give_up_at = time.monotonic() + _SECONDS_TO_LEARN_CAUSE
        for received in self._agents.messages(
            lambda: not self._running or self._cause() or time.monotonic() > give_up_at
        ):
            self._take(*received)
        if self._failures and time.time() > deadline:
            return out_of_time()
        return self._cause() or next(iter(self._failures), None)

    def _stop(self, grace: float) -> None:
        waiting = set(range(len(self._jobs)))
        # The agent of a lost host may be dead and its processes alive, so a new one looks.
        lost = waiting - set(self._agents.links)
        for index in waiting:
            link = self._agents.links.get(index) or self._agents.connect(index)
            link.send("stop", mark=self._jobs[index]["mark"], grace=0 if index in lost else grace)
        start = time.monotonic()

        def is_done() -> bool:
            waited = time.monotonic() - start
            live = (waiting | self._running) & set(self._agents.links)
            return (
                not (live - lost if waited > _GRACE_AFTER_FAILURE else live) or waited > grace + 10
            )

        self._running -= lost
        for index, message in self._agents.messages(is_done):
            self._take(index, message)
            waiting -= {index} if message["kind"] == "stopped" else set()

    def complete(
        self,
        deadline: float,
        is_preempted: Callable[[], bool],
        on_start: Callable[[], None] = lambda: None,
    ) -> Failure | None:
        grace = GRACE
        try:
            self._start()
            on_start()
            failure = self._watch(deadline, is_preempted)
            if failure is None:
                grace = 0
            elif failure.may_restart and failure.status != _TERMINATED:
                grace = _GRACE_AFTER_FAILURE
            return failure
        except KeyboardInterrupt:
            self._console.say(f"stopping; the job has {GRACE} s to save. Ctrl-C again kills it.")
            raise
        finally:
            try:
                if grace:
                    self._stop(grace)
            except KeyboardInterrupt:
                self._stop(0)
                raise
