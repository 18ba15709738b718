"""Where the job's store is, serving it, and how long to wait for a host."""

import contextlib
import ipaddress
import socket
import sys
import time
from collections.abc import Callable

import torch.distributed as dist

from podling_host.base import supervisor
from podling_host.base.environment import variable, whole_number
from podling_host.cluster import discovery

LOOPBACK = "127.0.0.1"


def timeout() -> int:
    """The seconds of silence after which a process counts as frozen or cut off."""
    return whole_number("PODLING_TIMEOUT", 60, least=1)


def stall_timeout() -> int:
    """The seconds for which a process that is alive may keep the others waiting."""
    return whole_number("PODLING_STALL_TIMEOUT", 1800, least=1)


def store_address() -> tuple[str, int]:
    if own := variable("PODLING_STORE"):
        host, _, port = own.rpartition(":")
        return host, int(port)
    pod = discovery.pod()
    if variable("WORLD_SIZE") and (master := variable("MASTER_ADDR")):
        return master, whole_number("MASTER_PORT", pod.port, most=65535)
    return pod.addresses[0], pod.port


def listen(host: str, port: int) -> socket.socket:
    """On that address only, unless it is a name or one that this machine does not own."""
    try:
        with contextlib.suppress(ValueError, OSError):
            address = ipaddress.ip_address(LOOPBACK if host == "localhost" else host)
            family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
            return socket.create_server((str(address), port), family=family, backlog=1024)
        if host == "localhost" or host.startswith("127."):
            return socket.create_server((LOOPBACK, port), backlog=1024)
        return socket.create_server(("", port), backlog=1024)
    except OSError as error:
        raise RuntimeError(
            f"cannot serve the job's store on port {port}: {error.strerror}. If an earlier job "
            "still runs, stop it; else choose another port with PODLING_PORT, on every host."
        ) from None


def serve(listener: socket.socket) -> dist.Store:
    """The job's store. Left to itself, it would listen on every interface."""
    host, port = listener.getsockname()[:2]
    reachable = LOOPBACK if host == "0.0.0.0" else host
    return dist.TCPStore(
        reachable, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def wait_for_hosts(missing: Callable[[], list[int]]) -> None:
    """Return once `missing` gives no host's number. It says so if that takes long."""
    start, told, has_warned = time.monotonic(), None, False
    while hosts := missing():
        waited = time.monotonic() - start
        if waited > 1 and hosts != told:
            supervisor.tell(waits_for=(told := hosts))
        addresses = discovery.pod().addresses
        names = ", ".join(f"{i} ({addresses[i]})" if i < len(addresses) else str(i) for i in hosts)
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
