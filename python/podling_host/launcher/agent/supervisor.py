"""The parent of a host's command. It reports the command's output and end, and cleans up."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from typing import Any

from podling_host.launcher.agent import processes
from podling_host.launcher.agent.output import Output

# What another launcher has left in the environment would give the command a second rank.
_FOREIGN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "PODLING_STORE")
_NOT_FOUND = 127


def _environment(job: dict[str, Any], agent: str) -> dict[str, str]:
    found = {name: value for name, value in os.environ.items() if name not in _FOREIGN}
    first = [it for it in map(os.path.expanduser, job["path"]) if os.path.isdir(it)]
    last = os.path.expanduser("~/.local/bin")  # which only a login shell would add
    found["PATH"] = os.pathsep.join([*first, found.get("PATH", os.defpath), last])
    return {**found, **job["variables"], "PODLING_AGENT": agent, processes.MARK: job["mark"]}


def _start(job: dict[str, Any], output: Output) -> subprocess.Popen[bytes]:
    if job["folder"]:
        os.chdir(os.path.expanduser(job["folder"]))
    pipes = [os.pipe(), os.pipe()]
    for number, (readable, _) in enumerate(pipes, 1):
        output.add(readable, number)
    try:
        return subprocess.Popen(
            job["command"],
            env=_environment(job, output.name),
            stdin=subprocess.DEVNULL,
            stdout=pipes[0][1],
            stderr=pipes[1][1],
            start_new_session=True,
        )
    finally:
        for _, writable in pipes:
            os.close(writable)


def _clean_up(job: dict[str, Any]) -> None:
    if job["clean_up"]:
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            subprocess.run(job["clean_up"], capture_output=True, timeout=20)


def supervise(job: dict[str, Any], send: Callable[..., None]) -> None:
    output = Output(send, is_contained=bool(job["clean_up"]))
    try:
        command = _start(job, output)
    except (OSError, ValueError) as error:
        hint = " Try python3, or --setup." if job["command"][0] == "python" else ""
        text = f"cannot run {job['command'][0]!r}: {error}.{hint}"
        send("line", time=time.time(), stream=2, rank=None, text=text)
        send("exit", status=_NOT_FOUND)
        return

    def end(grace: float) -> threading.Thread:
        ending = threading.Thread(target=processes.end, args=(job["mark"], grace, command.pid))
        ending.start()
        return ending

    signal.signal(signal.SIGTERM, lambda *_: end(job["grace"]))
    signal.signal(signal.SIGALRM, lambda *_: end(job["grace"]))
    signal.setitimer(signal.ITIMER_REAL, job["seconds"] or 0)
    while command.poll() is None:
        output.pump(0.1)
    # A shell dies of SIGTERM at once, while the program that it has started saves its state.
    ending = end(job["grace"] if command.returncode == -signal.SIGTERM else 2)
    while ending.is_alive():
        output.pump(0.02)
    _clean_up(job)
    deadline = time.monotonic() + 2
    while output.pump(0) and time.monotonic() < deadline:
        pass
    send("exit", status=command.returncode)
