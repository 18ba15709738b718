"""The agents of all hosts: asking them, and noticing one that falls silent."""

import collections
import queue
import textwrap
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from podling_host.base.errors import CommandError
from podling_host.launcher import ssh
from podling_host.launcher.cluster import Host
from podling_host.launcher.link import Link, Message

LOST = 255  # as ssh exits

_SECONDS_TO_CONNECT = 60  # gcloud may have to send a key first
_TICK = 0.25


class UnreachableError(CommandError):
    def __init__(self, message: str) -> None:
        super().__init__(message, LOST)


class AgentPool:
    def __init__(self, hosts: list[Host], timeout: int) -> None:
        self.hosts, self._timeout = hosts, timeout
        # Bounded, so that a job cannot print faster than the terminal and fill this memory.
        self._inbox: queue.Queue[tuple[Link, Message]] = queue.Queue(10_000)
        self._set_aside: collections.deque[tuple[int, Message]] = collections.deque()
        self.links: dict[int, Link] = {}
        self._counted_at = time.monotonic()

    def __enter__(self) -> "AgentPool":
        return self

    def __exit__(self, *_: object) -> None:
        for link in self.links.values():
            link.close_input()
        deadline = time.monotonic() + 3
        for link in self.links.values():
            link.close(max(deadline - time.monotonic(), 0))

    def connect(self, index: int) -> Link:
        link = self.links[index] = Link(index, self.hosts[index], self._inbox)
        link.silence = min(self._timeout - _SECONDS_TO_CONNECT, 0)
        link.send("hello", timeout=self._timeout)
        return link

    def _find_silent(self) -> Link | None:
        # A launcher that was suspended, or held up by its terminal, must not blame the hosts.
        now = time.monotonic()
        passed, self._counted_at = min(now - self._counted_at, 4 * _TICK), now
        for link in self.links.values():
            link.silence += passed
        return next((it for it in self.links.values() if it.silence > self._timeout), None)

    def _receive(self) -> tuple[int, Message] | None:
        if link := self._find_silent():
            message: Message = {"kind": "lost", "reason": "", "is_silent": True}
        else:
            try:
                link, message = self._inbox.get(timeout=_TICK)
            except queue.Empty:
                return None
        if self.links.get(link.index) is not link:
            return None
        link.silence = 0
        if message["kind"] == "lost":
            self.links.pop(link.index).close()
        return link.index, message

    def receive(self) -> tuple[int, Message] | None:
        """The next message and its host's number, if one comes within a moment."""
        return self._set_aside.popleft() if self._set_aside else self._receive()

    def messages(self, until: Callable[[], object]) -> Iterator[tuple[int, Message]]:
        while not until():
            if received := self.receive():
                yield received

    def describe_loss(self, index: int, message: Message) -> str:
        name = self.hosts[index].name
        if message.get("is_silent"):
            return f"{name} has not answered for {self._timeout} s: it is frozen or cut off"
        reason = message["reason"].rpartition("\n")[2]
        return f"the connection to {name} has ended" + (f" ({reason})" if reason else "")

    def _replies(self, kind: str, asked: Iterable[int]) -> list[Message]:
        replies: dict[int, Message | None] = dict.fromkeys(asked)
        problems = []
        while None in replies.values():
            index, message = self._receive() or (-1, {"kind": "beat"})
            if message["kind"] == "lost":
                reason = message["reason"] or "it does not answer."
                remedy = ssh.remedy(reason) if self.hosts[index].shell else ""
                details = textwrap.indent(f"{reason}\n{remedy}".strip(), "  ")
                problems.append(f"cannot reach {self.hosts[index].name}:\n{details}")
            elif message["kind"] != "reply" or message["to"] != kind:
                self._set_aside.extend([] if message["kind"] == "beat" else [(index, message)])
                continue
            elif "error" in message:
                problems.append(f"{self.hosts[index].name} cannot {kind}: {message['error']}")
            if index in replies:
                replies[index] = message
        if problems:
            raise UnreachableError("\n".join(problems))
        return [reply or {} for reply in replies.values()]

    def handshake(self) -> list[Message]:
        """Connect to all. Each says what address and hardware it has."""
        for index in range(len(self.hosts)):
            self.connect(index)
        return self._replies("hello", range(len(self.hosts)))

    def ask(
        self, kind: str, fields: Callable[[int], dict[str, Any]], among: Iterable[int] | None = None
    ) -> list[Message]:
        asked = list(range(len(self.hosts)) if among is None else among)
        for index in asked:
            if index in self.links:
                self.links[index].send(kind, **fields(index))
        return self._replies(kind, [index for index in asked if index in self.links])
