"""Usually imported as `xu`."""

import copy
import functools
import os
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from podling.distributed.batches import DataWrapper as DataWrapper
from podling_host.base.environment import getenv_as as getenv_as

Function = Callable[..., Any]

TmpFolder = tempfile.TemporaryDirectory


class SampleGenerator:
    """Yields `data` `sample_count` times in each pass, to measure a model without its input."""

    def __init__(self, data: Any, sample_count: int) -> None:
        if sample_count < 0:
            raise ValueError(f"SampleGenerator: expected a count from 0, but got {sample_count}.")
        self._data, self._count, self._given = data, sample_count, 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "SampleGenerator":
        return SampleGenerator(self._data, self._count)

    def __next__(self) -> Any:
        if self._given >= self._count:
            raise StopIteration
        self._given += 1
        return self._data

    next = __next__


class FnDataGenerator:
    """Yields `count` batches from `gen_tensor`, each with its target `func(batch)`."""

    def __init__(
        self,
        func: Function,
        batch_size: int,
        gen_tensor: Function,
        dims: Sequence[int] | None = None,
        count: int = 1,
    ) -> None:
        self._func, self._count, self._given = func, count, 0
        self._make = functools.partial(gen_tensor, batch_size, *(dims or [1]))

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> "FnDataGenerator":
        fresh = copy.copy(self)
        fresh._given = 0
        return fresh

    def __next__(self) -> tuple[Any, Any]:
        if self._given >= self._count:
            raise StopIteration
        self._given += 1
        return (batch := self._make()), self._func(batch)

    next = __next__


class LazyProperty:
    def __init__(self, gen_fn: Function) -> None:
        self._make = gen_fn

    @functools.cached_property
    def value(self) -> Any:
        return self._make()


class Cleaner:
    """Calls `func` when it is collected, or at exit."""

    def __init__(self, func: Function) -> None:
        weakref.finalize(self, func)


def for_each_instance_rewrite(value: Any, select_fn: Function, fn: Function) -> Any:
    """A copy of nested containers and objects, with `fn` of each part that is selected."""
    done: dict[int, Any] = {}
    alive = []  # a DataWrapper may make its tensors anew, and the next would get their ids

    def visit(it: Any) -> Any:
        if id(it) in done:
            return done[id(it)]
        alive.append(it)
        done[id(it)] = it  # a cycle leads back to the original
        if select_fn(it):
            done[id(it)] = fn(it)
        elif isinstance(it, dict):
            done[id(it)] = {visit(key): visit(item) for key, item in it.items()}
        elif isinstance(it, set):
            done[id(it)] = set(map(visit, it))
        elif isinstance(it, list | tuple):
            done[id(it)] = list(map(visit, it))
        elif isinstance(it, DataWrapper):
            done[id(it)] = it.from_tensors(list(map(visit, it.get_tensors())))
        elif getattr(it, "__dict__", None) and (twin := copy.copy(it)) is not it:
            done[id(it)] = twin
            vars(twin).update({name: visit(item) for name, item in vars(it).items()})
        return done[id(it)]

    return visit(value)


def for_each_instance(value: Any, select_fn: Function, fn: Function) -> None:
    for_each_instance_rewrite(value, select_fn, lambda it: (fn(it), it)[1])


def as_list(t: Any) -> Any:
    return t if isinstance(t, list | tuple) else [t]


def list_copy_append(ilist: Iterable[Any], item: Any) -> list[Any]:
    return [*ilist, item]


def flatten_nested_tuple(inputs: Any) -> tuple[Any, ...]:
    if not isinstance(inputs, list | tuple):
        return (inputs,)
    return tuple(leaf for it in inputs for leaf in flatten_nested_tuple(it))


def shape(inputs: Any) -> list[int]:
    """Of nested lists."""
    if not isinstance(inputs, list | tuple):
        return []
    inner = {tuple(shape(it)) for it in inputs} or {()}
    if len(inner) > 1:
        raise AssertionError(f"shape: expected items of one shape, but got {sorted(inner)}.")
    return [len(inputs), *inner.pop()]


def parallel_work(num_workers: int, fn: Function, *args: Iterable[Any]) -> list[Any]:
    with ThreadPoolExecutor(num_workers) as pool:
        return list(pool.map(fn, *args))


def check_env_flag(name: str, default: str = "") -> bool:
    text = os.environ.get(name, default)
    return int(text) > 0 if text.isdecimal() else text == "true"


def eprint(*args: Any, **kwargs: Any) -> None:
    print(*args, **kwargs, file=sys.stderr)


def null_print(*args: Any, **kwargs: Any) -> None:
    pass


def get_print_fn(debug: bool | None = None) -> Function:
    return eprint if (check_env_flag("DEBUG") if debug is None else debug) else null_print


class TimedScope:
    """Prints `msg` and the host's milliseconds in the block, unless it was given an error."""

    def __init__(self, msg: str = "", printfn: Function | None = eprint) -> None:
        self._message, self._print = msg, printfn or get_print_fn()

    def __enter__(self) -> "TimedScope":
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: Any) -> None:
        self._print(f"{self._message}{(time.perf_counter() - self._start) * 1e3:.3f}ms")

    def set_error(self, error: Any) -> None:
        self._print = self._print if error is None else null_print


def timed(fn: Function, msg: str = "", printfn: Function | None = eprint) -> Any:
    with TimedScope(msg, printfn):
        return fn()


def get_free_tcp_ports(n: int = 1) -> list[int]:
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(n)]
        return [it.getsockname()[1] for it in sockets]
