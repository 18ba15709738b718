"""Decides, from the status of every replica, whether the job can go on. It does no I/O."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from podling.job.watchdog.membership import Member, list_members

_SECONDS_TO_PUBLISH = 2
_SAME_CALLS = (
    "All must make the same calls, with the same shapes. Look for a branch on the rank, batches of "
    "different sizes, or under SPMD a tensor that only one host reads."
)


class CollectiveLaunch(NamedTuple):
    """One run of a program that all take part in."""

    collectives: int
    with_ancestors: int
    line: str
    # Under SPMD, the place, description and digest of each new input that other hosts hold too.
    uploads: Sequence[tuple[str, str, int]] = ()


@dataclass(frozen=True)
class Replica:
    """One device's status, or under SPMD one process's."""

    member: Member
    count: int  # of its collective launches
    latest: list[CollectiveLaunch]  # those that have not yet been compared
    line: str
    # "running", "compiling", "device" (waits for it), "host" (waits for others), "peers" (to start
    # a collective or a transfer), "finished" or "stopped" (by SIGTERM, once all have saved)
    doing: str
    reason: str = ""  # what it waits for others in
    waits: int = 0  # how often it has done so
    refusal: str = ""  # why its peers never will start it: theirs "differs", or one has "left"

    def launch(self, number: int) -> CollectiveLaunch | None:
        index = number - 1 - (self.count - len(self.latest))
        return self.latest[index] if 0 <= index < len(self.latest) else None

    def describe(self) -> str:
        return {
            "running": f"at {self.line}",
            "compiling": f"compiling the step of {self.line}",
            "device": f"waiting for step {self.count} at {self.line}",
            "host": f"waiting in {self.reason} at {self.line}",
            "peers": f"waiting in {self.reason} at {self.line}",
            "finished": f"finished after {self.count} steps",
            "stopped": f"stopped by SIGTERM after {self.count} steps",
        }[self.doing]


class JobError(Exception):
    has_culprit = fails = False


class EarlyExitError(JobError):
    """Some have left, perhaps with a status of their own that says why."""

    has_culprit = True


class DivergenceError(JobError):
    """What the job has computed is wrong, even if all have finished."""

    fails = True


_Launches = list[tuple[Member, CollectiveLaunch]]


def _table(rows: Iterable[tuple[Member, str]]) -> str:
    groups: dict[str, list[Member]] = {}
    for member, text in rows:
        if member not in (group := groups.setdefault(text, [])):
            group.append(member)
    return "".join(f"\n  {list_members(who)}: {text}" for text, who in groups.items())


def _programs(launches: _Launches, digest: Callable[[CollectiveLaunch], int]) -> str | None:
    """A table of who ran what, if they differ."""
    if len({digest(it) for _, it in launches}) < 2:
        return None
    return _table(
        (member, f"program {digest(it) % 16**8:08x}, cut at {it.line}") for member, it in launches
    )


def _compare_uploads(launches: _Launches, number: int) -> None:
    first: dict[str, tuple[Member, int]] = {}
    for member, launch in launches:
        for place, what, digest in launch.uploads:
            other, expected = first.setdefault(place, (member, digest))
            if digest != expected:
                raise DivergenceError(
                    f"{other} and {member} give different values for {what} in step "
                    f"{number}, cut at {launch.line}. Under SPMD, hosts must agree on all that "
                    "they both hold. Call torch.manual_seed with one seed on every host before "
                    "building the model, and load the same rows wherever the mesh repeats them."
                )


@dataclass
class HangDetector:
    timeout: float
    stall_timeout: float
    warn: Callable[[str], None]
    agreed: int = 0  # so many collective launches of every replica are equal
    _progress: object = None
    _since: float = 0
    _warned: set[str] = field(default_factory=set)

    def _warn_once(self, key: str, text: str) -> None:
        if key not in self._warned:
            self._warned.add(key)
            self.warn(text)

    def _compare(self, replicas: list[Replica]) -> None:
        reached = min(it.count for it in replicas)
        oldest = min(it.count - len(it.latest) for it in replicas)
        for number in range(max(self.agreed, oldest) + 1, reached + 1):
            launches = [(it.member, launch) for it in replicas if (launch := it.launch(number))]
            if table := _programs(launches, lambda it: it.collectives):
                raise JobError(
                    f"the ranks run different programs as their step {number}:{table}\n"
                    f"{_SAME_CALLS}"
                )
            _compare_uploads(launches, number)
            if table := _programs(launches, lambda it: it.with_ancestors):
                self._warn_once(
                    "ancestors",
                    f"the ranks compute the inputs of their collectives differently in step "
                    f"{number}, which can hang on a TPU. Pad batches to one shape.{table}",
                )
        self.agreed = max(self.agreed, reached)

    def review(self, replicas: list[Replica], now: float) -> None:
        """Raises a JobError if the job cannot go on."""
        self._compare(replicas)
        progress = [(it.count, it.waits, it.doing) for it in replicas]
        if progress != self._progress:
            self._progress, self._since = progress, now
        seconds = now - self._since
        ahead = max(it.count for it in replicas)
        behind = [it for it in replicas if it.count < ahead]

        def where() -> str:
            return _table((it.member, it.describe()) for it in replicas)

        def is_blocked(it: Replica) -> bool:
            waits_for_others = it.doing == "device" and it.count > self.agreed
            return waits_for_others or it.doing in ("host", "peers", "finished", "stopped")

        # The other side's status may come a moment later.
        differing = [it for it in replicas if it.refusal == "differs"]
        if len(differing) > 1 or (differing and seconds > _SECONDS_TO_PUBLISH):
            raise JobError(
                f"the ranks run different programs as their step {ahead + 1}:{where()}\n"
                f"{_SAME_CALLS}"
            )
        is_stranded = any(it.refusal == "left" for it in replicas)
        if is_stranded and any(it.doing == "finished" for it in replicas):
            raise EarlyExitError(
                f"some ranks have finished, and others wait for them:{where()}\n"
                "Give every rank the same number of batches, and every send a recv."
            )
        if any(it.doing == "finished" for it in behind):
            raise EarlyExitError(
                f"some ranks have finished, and others run step {ahead}, which needs them:"
                f"{where()}\nGive every rank the same number of batches."
            )
        if seconds <= self.timeout or all(it.doing in ("finished", "stopped") for it in replicas):
            return
        if all(is_blocked(it) for it in replicas):
            raise JobError(
                f"the ranks have waited for each other for {seconds:.0f} s:{where()}\n"
                "All must make the same calls, in the same order."
            )
        is_awaited = any(
            it.doing == "peers" or (behind and it.doing == "device") for it in replicas
        )
        if is_awaited or (ahead > 0 and all(it.doing == "device" for it in replicas)):
            stalled = f"a step has not ended after {seconds:.0f} s:{where()}"
            if seconds > self.stall_timeout:
                raise JobError(
                    f"{stalled}\nIf that is as it should be, raise PODLING_STALL_TIMEOUT."
                )
            self._warn_once(behind[0].line if behind else "", stalled)
