"""Runs checks in worker processes, so that a crash or a hang costs one entry and not the run."""

import collections
import faulthandler
import multiprocessing
import multiprocessing.connection
import signal
import time

from conformance.results import Outcome, Result

# Forked workers inherit OpInfo, so replacing one is cheap. The parent must never start XLA.
_CONTEXT = multiprocessing.get_context("fork")


def run_in_workers(start, keys, jobs, timeout):
    """Yields a result for each (name, dtype) as it arrives.

    Each worker calls `start()` once, to get the function from a name and a dtype to a result.
    """
    waiting = collections.deque(keys)
    workers = []
    try:
        while waiting or any(worker.key for worker in workers):
            while len(workers) < jobs and len(waiting) > sum(not w.key for w in workers):
                workers.append(_Worker(start))
            for worker in workers:
                if waiting and not worker.key:
                    worker.give(waiting.popleft(), timeout)
            busy = [worker for worker in workers if worker.key]
            patience = min(worker.deadline for worker in busy) - time.monotonic()
            multiprocessing.connection.wait([worker.pipe for worker in busy], max(patience, 0))
            yield from filter(None, [worker.collect() for worker in busy])
            workers = [worker for worker in workers if not worker.pipe.closed]
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    def __init__(self, start):
        self.key = None
        self.deadline = None
        self.pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(start, theirs, self.pipe))
        self._process.daemon = True
        self._process.start()
        theirs.close()
        try:
            self.pipe.recv()
        except EOFError:
            raise SystemExit("conformance: a worker could not start; its error is above.") from None

    def give(self, key, timeout):
        self.key = key
        self.deadline = time.monotonic() + timeout
        self.pipe.send(key)

    def collect(self):
        """The result of the work in hand, or None while that is still running."""
        if self.pipe.poll():
            try:
                result = self.pipe.recv()
            except (EOFError, ConnectionError):
                result = Result(*self.key, Outcome.CRASHED, self._cause_of_death())
                self.stop()
        elif time.monotonic() >= self.deadline:
            result = Result(*self.key, Outcome.TIMED_OUT, "no result within the time limit")
            self.stop()
        else:
            return None
        self.key = None
        return result

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()

    def _cause_of_death(self):
        self._process.join(timeout=5)
        code = self._process.exitcode
        if code is not None and code < 0:
            return f"the worker died of {signal.Signals(-code).name}"
        return f"the worker exited with status {code}"


def _serve(start, pipe, parents_end):
    parents_end.close()  # or a worker would outlive a parent that was killed
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    check = start()
    pipe.send("ready")
    while True:
        try:
            key = pipe.recv()
        except EOFError:
            return
        pipe.send(check(*key))
