"""What the launcher needs to know of the hosts, wherever they come from."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field

# While a job runs this is its console, which also writes to the job's log.
listener: ContextVar[Callable[[str], None] | None] = ContextVar("listener", default=None)


def say(text: str) -> None:
    if console := listener.get():
        console(text)
    else:
        print(f"podling: {text}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Host:
    name: str
    # The arguments that, with a shell command as one more, run it there with this process's
    # standard streams. None for a process on this machine.
    shell: tuple[str, ...] | None
    # By which the other hosts reach it. None: the one at which SSH reached it.
    address: str | None = None
    variables: dict[str, str] = field(default_factory=dict)


class Cluster(ABC):
    """It is pickled into the job's record, so that `podling stop` can release it later.
    Methods raise CommandError, and `say` what they do."""

    is_local = False

    @abstractmethod
    def __str__(self) -> str: ...

    @abstractmethod
    def hosts(self) -> list[Host]:
        """Ready for a command. It is called before each attempt, and may create them."""

    def preview(self) -> tuple[list[str], list[Host]]:
        """For --dry-run: what `hosts` and `release` would do, and the hosts. It changes nothing."""
        return [], self.hosts()

    def preempted(self) -> bool:
        """Whether the hosts were taken away, and the next call of `hosts` makes bare new ones.
        It raises if they are gone for good."""
        return False

    def release(self) -> bool:
        """Whether the hosts no longer exist, and so run nothing. It is called at every exit, after
        a failure or an interrupt too, and perhaps twice."""
        return False
