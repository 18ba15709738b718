"""Who takes part in the job, and whether they fit together."""

import contextlib
import json
import socket
from dataclasses import asdict, dataclass
from importlib import metadata

import torch

import podling
from podling.job import job, network, signing
from podling.job.messages import Messages, await_readers

_RUNTIMES = ("libtpu", "jaxlib", "jax-cuda13-pjrt", "jax-cuda12-pjrt")


@dataclass(frozen=True)
class Member:
    rank: int
    host: str
    # It listens here and never answers. A refusal tells a dead process from a frozen one.
    address: str
    port: int
    facts: dict[str, str]  # which must be equal in all

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"

    def is_gone(self) -> bool:
        try:
            socket.create_connection((self.address, self.port), 0.2).close()
        except OSError as error:
            return isinstance(error, ConnectionRefusedError)
        return False


def list_members(members: list[Member]) -> str:
    """Such as "ranks 0, 1 on a and rank 2 on b"."""
    by_host: dict[str, list[str]] = {}
    for member in members:
        by_host.setdefault(member.host, []).append(str(member.rank))
    return " and ".join(
        f"rank{'s' * (len(ranks) > 1)} {', '.join(ranks)} on {host}"
        for host, ranks in by_host.items()
    )


def _facts() -> dict[str, str]:
    facts = {
        "the number of processes": str(job.process().count),
        "the version of Podling": podling.__version__,
        "the version of torch": torch.__version__.partition("+")[0],
    }
    for package in _RUNTIMES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            facts[f"the version of {package}"] = metadata.version(package)
    return facts


def _difference(members: list[Member]) -> str | None:
    for fact in members[0].facts:
        holders: dict[str, list[Member]] = {}
        for member in members:
            if fact in member.facts:
                holders.setdefault(member.facts[fact], []).append(member)
        if len(holders) > 1:
            found = "; ".join(f"{value} for {list_members(who)}" for value, who in holders.items())
            return f"the hosts differ in {fact}: {found}. Install and run the same on every host."
    return None


def join() -> tuple[list[Member], socket.socket]:
    """All, by rank, and this one's listener."""
    process, store, address = job.process(), job.store(), job.own_address()
    listener = network.listen(address, 0)
    own = Member(process.rank, job.host_name(), address, listener.getsockname()[1], _facts())
    messages = Messages(store, "members")
    messages.put(process.rank, json.dumps(asdict(own)).encode())
    known: dict[int, Member] = {process.rank: own}

    def missing() -> list[int]:
        absent = [rank for rank in range(process.count) if rank not in known]
        known.update({r: Member(**json.loads(it)) for r, it in messages.poll(absent, 0).items()})
        members = [known[rank] for rank in sorted(known)]
        # Those that disagree on their number would wait for ever for the rest.
        counts = {member.facts["the number of processes"] for member in members}
        if (len(known) == process.count or len(counts) > 1) and (found := _difference(members)):
            await_readers(store, process.count, 5)
            raise RuntimeError(found)
        return sorted({rank // process.local_count for rank in absent if rank not in known})

    try:
        network.wait_for_hosts(missing)
    except signing.ForgedError:
        await_readers(store, process.count, 5)
        raise
    return [known[rank] for rank in range(process.count)], listener
