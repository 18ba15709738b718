"""Settles the hosts' addresses and the store's port, and tries them before the job does."""

from podling_host.launcher.agent_pool import AgentPool, UnreachableError
from podling_host.launcher.link import Message

_SECONDS_TO_CONNECT = 8
# Each host tries the store and so many hosts after it, which on a small pod is all.
_NEIGHBOURS = 16


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address in ("::1", "localhost")


def find_addresses(agents: AgentPool, host_infos: list[Message]) -> list[str]:
    addresses = [
        host.address or host_info["address"]
        for host, host_info in zip(agents.hosts, host_infos, strict=True)
    ]
    if outside := [it for it in addresses if not _is_loopback(it)]:
        # The launcher's own machine, or one behind a tunnel, was reached by an address that
        # means nothing to the others.
        hidden = [i for i, it in enumerate(addresses) if _is_loopback(it)]
        routes = agents.ask("route", lambda _: {"other": outside[0]}, hidden)
        for index, route in zip(hidden, routes, strict=True):
            addresses[index] = route["address"]
    return addresses


def check(agents: AgentPool, addresses: list[str], port: int | None) -> int:
    """Return the store's port, or raise if one host cannot connect to another."""
    count = len(addresses)
    replies = agents.ask(
        "listen", lambda i: {"address": addresses[i], "ports": [0, port][: 2 - bool(i)]}
    )
    store = int(replies[0]["ports"][1])

    def targets(index: int) -> list[tuple[int, int]]:
        others = [(index + step) % count for step in range(1, min(count, _NEIGHBOURS + 1))]
        return [(0, store), *((other, replies[other]["ports"][0]) for other in others)]

    outcomes = agents.ask(
        "probe",
        lambda index: {
            "targets": [(addresses[other], port) for other, port in targets(index)],
            "seconds": _SECONDS_TO_CONNECT,
        },
    )
    blocked = [
        f"  {agents.hosts[index].name} cannot reach {agents.hosts[other].name} at "
        f"{addresses[other]}, port {port}: {failure}"
        for index, outcome in enumerate(outcomes)
        for (other, port), failure in zip(targets(index), outcome["failures"], strict=True)
        if failure
    ]
    if blocked:
        raise UnreachableError(
            "the hosts cannot connect to each other, so nothing was started:\n"
            + "\n".join(blocked[:20])
            + "\nLet the firewall pass all TCP ports between them. If they share another network, "
            "give each host's address=IP in a host file."
        )
    return store
