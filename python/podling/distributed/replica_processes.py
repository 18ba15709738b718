"""Starts one host's replica processes, and waits for them."""

import atexit
import contextlib
import ctypes
import os
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import torch

from podling.job import network, shutdown, signing, watchdog
from podling.job.watchdog import monitor
from podling_host.base import supervisor
from podling_host.cluster import discovery

_TERMINATED = (-signal.SIGTERM, 128 + signal.SIGTERM)
_OMP_PAUSE_SOFT = 1


def _run(
    index: int, first: int, variables: dict[str, str], folder: str, main: Any, work: Any
) -> None:
    os.environ.update(variables, RANK=str(first + index), LOCAL_RANK=str(index))
    monitor.error_file = Path(folder, str(index))
    supervisor.label_output(first + index)
    try:
        main(*work)
        shutdown.leave_job()
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        if code not in _TERMINATED:  # then the others are saving their state too
            watchdog.fail(error)
        atexit.register(shutdown.leave_now, code if isinstance(code, int) else 1)
        raise
    finally:
        shutdown.run_reports()


@contextlib.contextmanager
def _passing_sigterm_on(processes: list[Any]) -> Iterator[threading.Event]:
    """The replicas may want to save their state first, which this process must outlive."""
    has_come = threading.Event()
    previous = signal.getsignal(signal.SIGTERM)

    def pass_on(*arguments: Any) -> None:
        has_come.set()
        for process in processes:
            process.terminate()
        if callable(previous):
            previous(*arguments)

    if threading.current_thread() is not threading.main_thread() or previous is None:
        yield has_come
        return
    signal.signal(signal.SIGTERM, pass_on)
    try:
        yield has_come
    finally:
        signal.signal(signal.SIGTERM, previous)


def _first_failure(processes: list[Any], terminated: threading.Event) -> int | None:
    running = {process.sentinel: index for index, process in enumerate(processes)}
    failures = []
    while running:
        # A process's own children may keep its sentinel open.
        ready = wait(list(running), 1)
        for sentinel, index in list(running.items()):
            if sentinel in ready or not processes[index].is_alive():
                del running[sentinel]
                processes[index].join()
                failures += [index] if processes[index].exitcode else []
        are_saving = all(processes[index].exitcode == _TERMINATED[1] for index in failures)
        if not (are_saving or terminated.is_set()):
            break
    return failures[0] if failures else None


def run(main: Callable[..., None], work: Any, count: int, daemon: bool, start_method: str) -> None:
    """Call `main(*work)` in `count` processes, which join those of the other hosts."""
    pod = discovery.pod()
    is_only_host = len(pod.addresses) == 1
    host, port = (network.LOOPBACK, 0) if is_only_host else network.first_host()
    with contextlib.ExitStack() as stack:
        # Listening before the processes start, and serving after, keeps threads out of a fork.
        listener = stack.enter_context(network.listen(host, port)) if pod.index == 0 else None
        variables = {
            "PODLING_STORE": f"{host}:{listener.getsockname()[1] if listener else port}",
            "WORLD_SIZE": str(count * len(pod.addresses)),
            "LOCAL_WORLD_SIZE": str(count),
            "NODE_RANK": str(pod.index),  # Composer asks for it
            **(signing.key_for_children() if is_only_host else {}),
        }
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        arguments = (pod.index * count, variables, folder, main, work)
        if start_method == "fork":
            # A child would wait for ever for the OpenMP threads that the fork has left behind.
            ctypes.CDLL(torch._C.__file__).omp_pause_resource_all(_OMP_PAUSE_SOFT)
        context = torch.multiprocessing.start_processes(
            _run, arguments, count, False, daemon, start_method
        )
        stores = []  # a list, so that no traceback keeps the port
        try:
            with _passing_sigterm_on(context.processes) as terminated:
                stores += [network.serve(listener)] if listener else []
                failed = _first_failure(context.processes, terminated)
        finally:
            for process in context.processes:
                process.kill()
                process.join()
            stores.clear()
        if failed is None:
            return
        if terminated.is_set() or context.processes[failed].exitcode == _TERMINATED[1]:
            sys.exit(_TERMINATED[1])
        if (error := Path(folder, str(failed))).exists():
            raise RuntimeError(error.read_text())
        # torch raises the traceback of the one process that it is left to look at.
        with open(os.devnull) as always_ready:
            context.sentinels = {always_ready: failed}
            context.join()
