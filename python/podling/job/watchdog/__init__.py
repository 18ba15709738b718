"""Turns a job that would hang into an error that names hosts and lines.

Each process has a heartbeat and publishes its devices' status. Rank 0 compares them, and the
others watch rank 0. Only a program's first run waits for any of this.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import traceback
from collections.abc import Iterator

import torch.distributed as dist

from podling import _engine
from podling.job import job, shutdown, termination
from podling.job.watchdog.device_status import replica_count
from podling.job.watchdog.membership import join
from podling.job.watchdog.monitor import Monitor
from podling_host.base import supervisor
from podling_host.base.environment import variable

# The process that names the cause is a moment behind those that only lose their connection.
_SECONDS_TO_LEARN_CAUSE = 5

_starting = threading.Lock()
_monitor: Monitor | None = None


def _own() -> Monitor | None:
    return _monitor if _monitor and _monitor.pid == os.getpid() else None


def start() -> None:
    """Wait for the job's other processes, and watch them from then on."""
    global _monitor
    if job.current().is_dry_run or (job.process().count == 1 and not variable("PODLING_STORE")):
        return
    with _starting:
        if _monitor is None:
            if job.has_given_rank() and not variable("PODLING_STORE"):
                supervisor.label_output(job.process().rank)
            _monitor = Monitor(*join())
            _engine.admit_by(_monitor.admit)
            if job.mode() != _engine.Mode.SPMD:
                store = dist.PrefixStore("negotiation", job.current().connect())
                _engine.connect_replicas(store, job.process().rank == 0)
            shutdown.before_leaving_job(_leave)
            atexit.register(_at_exit)
            if multiprocessing.parent_process():  # if it was forked, it runs no atexit function
                multiprocessing.util.Finalize(None, _at_end_of_child, exitpriority=0)


@contextlib.contextmanager
def waiting(reason: str | None) -> Iterator[None]:
    """While this thread waits for others on the host. None: because it has finished."""
    start()
    with monitor.waiting(reason) if (monitor := _own()) else contextlib.nullcontext():
        yield


def fail(error: BaseException) -> None:
    """Tell the others that this process is about to end, unless one of them is the cause."""
    if not (monitor := _own()):
        return
    if isinstance(error, dist.DistError) or "an XLA program failed" in str(error):
        monitor.await_error(_SECONDS_TO_LEARN_CAUSE)
    monitor.report_failure(error)


def _leave() -> None:
    if monitor := _own():
        shutdown.finish_steps()
        if _engine.started() and not termination.has_left():
            for device in range(replica_count()):
                _engine.leave_replicas(device)
        monitor.leave()


def _at_exit() -> None:
    if not _own():
        return
    if (error := getattr(sys, "last_value", None)) and not hasattr(sys, "ps1"):
        fail(error)
        # The others may never reach the collective in flight.
        shutdown.leave_now(130 if isinstance(error, KeyboardInterrupt) else 1)
    _leave_together()


def _at_end_of_child() -> None:
    error = sys.exc_info()[1]  # multiprocessing is about to report it
    if error is None or (isinstance(error, SystemExit) and not error.code):
        _leave_together()


def _leave_together() -> None:
    try:
        shutdown.leave_job()
    except Exception as error:
        traceback.print_exc()
        fail(error)
        shutdown.leave_now(1)
