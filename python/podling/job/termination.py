"""Putting off SIGTERM until a checkpoint is saved."""

import os
import signal
import threading
from typing import Any, NoReturn

STATUS = 128 + signal.SIGTERM  # what a shell reports for a process that the signal has ended


class _State:
    def __init__(self) -> None:
        self.deferrers: set[int] = set()
        self.received = False
        self.interrupts = self.has_left = self.shields_workers = False
        self.previous: Any = signal.SIG_DFL


_state = _State()


def _handle(number: int, frame: Any) -> None:
    # It may interrupt any line, so it takes no lock.
    if _state.interrupts:
        leave()
    elif _state.deferrers:
        _state.received = True
    elif callable(_state.previous):
        _state.previous(number, frame)
    elif _state.previous != signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _is_caught() -> bool:
    return signal.getsignal(signal.SIGTERM) is _handle


def catch() -> bool:
    """Only the main thread can, so it does before it starts replicas in threads. The signal has
    its usual effect until one of them defers it."""
    if threading.current_thread() is threading.main_thread():
        if not _is_caught():
            _state.previous = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
        signal.signal(signal.SIGTERM, _handle)  # again, in case a plugin has put in its own
    return _is_caught()


def defer(who: int) -> bool:
    """Whether it can be deferred."""
    _state.deferrers.add(who)
    _state.has_left = False
    return catch()


def stop_deferring(who: int) -> None:
    _state.deferrers.discard(who)


def received() -> bool:
    return _state.received


def has_left() -> bool:
    return _state.has_left


def leave() -> NoReturn:
    """Do what the signal asked for. The program's own handler gets its turn first."""
    was_received, _state.received = _state.received, False
    _state.interrupts, _state.has_left = False, True
    if was_received and callable(_state.previous):
        _state.previous(signal.SIGTERM, None)
    raise SystemExit(STATUS)


def interrupt() -> None:
    """From another thread: have the main one `leave`, wherever it is."""
    if _is_caught() and not _state.has_left:
        _state.interrupts = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _forget() -> None:
    if _is_caught():
        signal.signal(signal.SIGTERM, _state.previous)
    _state.deferrers, _state.received, _state.interrupts = set(), False, False


os.register_at_fork(after_in_child=_forget)


def shield_loader_workers() -> None:
    """A machine that shuts down signals every process, and PyTorch answers the death of a worker
    by raising in the trainer, wherever that is. From now on, workers end only with the trainer."""
    _state.shields_workers = True


def shields_loader_workers() -> bool:
    return _state.shields_workers
