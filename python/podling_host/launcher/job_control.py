"""`podling logs` and `podling stop`: a job that was started earlier."""

import contextlib
import heapq
import os
import signal
import sys
import time
from pathlib import Path

from podling_host.launcher import running
from podling_host.launcher.agent_pool import AgentPool, UnreachableError
from podling_host.launcher.cluster import say
from podling_host.launcher.console import Console
from podling_host.launcher.records import Record

_TIMEOUT = 30


def _show_local_logs(record: Record, follow: bool, only: str = "*.log", start: int = 0) -> None:
    offsets: dict[Path, int] = {}
    while True:
        goes_on = follow and record.supervisor()
        with contextlib.ExitStack() as stack:
            paths = sorted(Path(record["logs"]).glob(only))
            files = {path: stack.enter_context(path.open("rb")) for path in paths}
            for path, file in files.items():
                file.seek(offsets.get(path, start))
            # Lines begin with their time.
            sys.stdout.buffer.writelines(heapq.merge(*files.values(), key=lambda line: line[:19]))
            sys.stdout.flush()
            offsets = {path: file.tell() for path, file in files.items()}
        if not goes_on:
            return
        time.sleep(0.3)


def _ask_hosts(record: Record, request: str, answer: str, **fields: object) -> int:
    """Show what comes until each has answered. Returns the first status that is not 0."""
    console, hosts = Console(None, {}), record.hosts()
    console.begin(hosts)
    waiting, losses, statuses = set(range(len(hosts))), [], {}
    with AgentPool(hosts, _TIMEOUT) as agents:
        for index in waiting:
            agents.connect(index).send(request, mark=record.mark(index), **fields)
        for index, message in agents.messages(lambda: not waiting):
            console.show(index, message)
            if message["kind"] == "exit":
                statuses[index] = message["status"]
                console.say(f"{hosts[index].name} has ended with status {message['status']}")
            if message["kind"] == "lost" and index in waiting:
                losses.append(agents.describe_loss(index, message))
            if message["kind"] in (answer, "lost"):
                waiting.discard(index)
    if losses:
        raise UnreachableError("\n".join(losses))
    return next((it if it > 0 else 128 - it for it in statuses.values() if it), 0)


def logs(record: Record, follow: bool) -> int:
    """With `follow` until the job ends, whose status it then returns."""
    if record.may_be_running() and not record.supervisor():
        status = _ask_hosts(record, "follow", "end", offset=0, waits=follow)
    else:
        _show_local_logs(record, follow)
        status = record["status"] or 0
    return status if follow else 0


def stop(record: Record) -> None:
    if supervisor := record.supervisor():
        said = Path(record["logs"], "podling.log")
        start = said.stat().st_size if said.exists() else 0
        os.kill(supervisor, signal.SIGTERM)
        os.kill(supervisor, signal.SIGCONT)
        _show_local_logs(record, True, said.name, start)
    elif record["status"] is not None:
        say(f"the job has already ended, with status {record['status']}")
    if record["status"] is not None:
        return
    loss = None
    try:
        _ask_hosts(record, "stop", "stopped", grace=running.GRACE)
    except UnreachableError as error:
        # They may have been deleted, and must not be taken for a running job for ever.
        record.update(is_out_of_reach=True)
        loss = error
    finally:
        is_gone = record.release()
    if loss and not is_gone:
        raise UnreachableError(f"{loss}\nIf they come back: podling stop {record.name}")
    record.finish(128 + signal.SIGTERM)
    say("the job was stopped")
