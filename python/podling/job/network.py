"""Where the job's store is, serving it, and how long to wait for a host."""

import contextlib
import functools
import ipaddress
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from podling_host.base import supervisor
from podling_host.base.environment import variable, whole_number
from podling_host.cluster import discovery
from podling_host.launcher.agent.network import address_towards

LOOPBACK = "127.0.0.1"
# Reserved for documentation, so the way to them is the default route. Nothing is sent.
_NOWHERE = ("198.51.100.1", "2001:db8::1")


def timeout() -> int:
    """The seconds of silence after which a process counts as frozen or cut off."""
    return whole_number("PODLING_TIMEOUT", 60, least=1)


def stall_timeout() -> int:
    """The seconds for which a process that is alive may keep the others waiting."""
    return whole_number("PODLING_STALL_TIMEOUT", 1800, least=1)


def _resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except OSError:
        return []
    return [str(it[4][0]) for it in sorted(found, key=lambda it: it[0] != socket.AF_INET)]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


@functools.cache
def _address_towards_any(hosts: tuple[str, ...]) -> str:
    for host in hosts:
        with contextlib.suppress(OSError):
            return address_towards(host)
    return LOOPBACK


def outward_address() -> str:
    """This host's, on its way to another of the job, or else on its default route."""
    pod = discovery.pod()
    others = [it for index, it in enumerate(pod.addresses) if it and index != pod.index]
    return _address_towards_any((*others[-1:], *_NOWHERE))


def _reachable(host: str) -> str:
    """On Debian a host's own name stands for loopback, where the others would not find it."""
    if host.partition(".")[0] == "localhost":
        return LOOPBACK
    found = _resolve(host)
    is_own_name = found and host not in found and all(map(_is_loopback, found))
    return outward_address() if is_own_name or host == "0.0.0.0" else host


def first_host() -> tuple[str, int]:
    pod = discovery.pod()
    return _reachable(pod.addresses[0]), pod.port


def store_address() -> tuple[str, int]:
    if own := variable("PODLING_STORE"):
        host, _, port = own.rpartition(":")
        return host, int(port)
    if variable("WORLD_SIZE") and (master := variable("MASTER_ADDR")):
        return _reachable(master), whole_number("MASTER_PORT", discovery.pod().port, most=65535)
    return first_host()


def _family(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def _is_own(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(_family(address)) as probe:
        probe.bind((address, 0))
        return True
    return False


def listen(host: str, port: int) -> socket.socket:
    """On one address: the host's, unless that is translated or its name is not yet known."""
    address = next(filter(_is_own, _resolve(host)), None) or outward_address()
    try:
        return socket.create_server((address, port), family=_family(address), backlog=1024)
    except OSError as error:
        raise RuntimeError(
            f"cannot serve the job's store on port {port}: {error.strerror}. If an earlier job "
            "still runs, stop it; else choose another port with PODLING_PORT, on every host."
        ) from None


def _server(host: str, port: int, master_listen_fd: int | None = None) -> dist.Store:
    return dist.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,  # those of one process share a port
        master_listen_fd=master_listen_fd,
    )


def serve(listener: socket.socket) -> dist.Store:
    """The job's store. Left to itself, it would listen on every interface."""
    host, port = listener.getsockname()[:2]
    return _server(host, port, master_listen_fd=listener.detach())


def serve_or_share(host: str, port: int) -> dist.Store:
    """init_process_group's env:// serves on MASTER_PORT too, and may have come first."""
    try:
        return serve(listen(host, port))
    except RuntimeError:
        if variable("MASTER_PORT") == str(port):
            with contextlib.suppress(dist.DistError):  # if another process has the port
                return _server(host, port)
        raise


def wait_for_hosts(missing: Callable[[], list[int]]) -> None:
    """Return once `missing` gives no host's number. It says so if that takes long."""
    start, told, has_warned = time.monotonic(), None, False
    while hosts := missing():
        waited = time.monotonic() - start
        if waited > 1 and hosts != told:
            supervisor.tell(waits_for=(told := hosts))
        known = dict(enumerate(discovery.pod().addresses))
        names = ", ".join(f"{i} ({known[i]})" if known.get(i) else str(i) for i in hosts)
        where = "{}:{}".format(*store_address())
        if waited > stall_timeout():
            raise RuntimeError(
                f"host {names} has not joined the job at {where} within {stall_timeout()} s "
                "(PODLING_STALL_TIMEOUT). Start the same command on every host, and let them "
                "reach that port."
            )
        if waited > timeout() and not has_warned:
            has_warned = True
            print(f"podling: still waiting for host {names} to join at {where}", file=sys.stderr)
        time.sleep(0.1)
    if told:
        supervisor.tell(waits_for=[])
