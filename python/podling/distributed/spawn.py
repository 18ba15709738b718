"""Runs a function once for each device of each host: a process per chip, a thread per device."""

import collections
import copy
import io
import os
import pickle
import queue
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, ClassVar, TypeVar

import cloudpickle
import torch

from podling import _engine
from podling.distributed import exchange, replica_processes, thread_generators
from podling.job import job, termination
from podling.runtime import default_seed, plugins, ranks, steps, tpu_info
from podling.runtime.devices import index_of, is_xla
from podling_host.base.environment import variable
from podling_host.cluster import tpu

T = TypeVar("T")
Function = Callable[..., Any]


class _ByValue:
    """Pickles a function that a new interpreter could not import, as one from a notebook."""

    class _Pickler(cloudpickle.Pickler):
        dispatch_table: ClassVar[Any] = collections.ChainMap(
            ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
            cloudpickle.Pickler.dispatch_table,
        )

    def __init__(self, work: Any) -> None:
        self._work = work

    def __reduce__(self) -> tuple[Function, tuple[bytes]]:
        file = io.BytesIO()
        self._Pickler(file).dump(self._work)
        return pickle.loads, (file.getvalue(),)


def _is_importable(fn: Function) -> bool:
    has_script = os.path.isfile(getattr(sys.modules["__main__"], "__file__", None) or "")
    return has_script and "<" not in getattr(fn, "__qualname__", "")


def run_in_threads(run: Callable[[int], T], names: Sequence[str]) -> list[T]:
    """`run(i)` on a thread for each name. An error is raised at once, as the others may hang."""
    results: list[Any] = [None] * len(names)
    outcomes: queue.Queue[BaseException | None] = queue.Queue()

    def report(i: int) -> None:
        try:
            results[i] = run(i)
            outcomes.put(None)
        except BaseException as error:
            outcomes.put(error)

    for i, name in enumerate(names):
        threading.Thread(target=report, args=(i,), name=name, daemon=True).start()
    for _ in names:
        if error := outcomes.get():
            raise error
    return results


def _run_replica(device: int, fn: Function, args: Sequence[Any]) -> None:
    _engine.exchange_device(device)
    default_seed.seed_replica()
    try:
        fn(ranks.global_ordinal(), *args)
    except SystemExit as leaving:
        if leaving.code:  # else it has finished, and the others are waiting to hear so
            raise
    steps.sync(wait=True)
    exchange.finish()


def _run_replicas(fn: Function, args: Sequence[Any]) -> None:
    _engine.set_mode(_engine.Mode.REPLICAS)
    count = len(_engine.local_devices())
    if count == 1:
        return _run_replica(0, fn, args)
    termination.catch()
    generators = thread_generators.install(count)

    def run(device: int) -> None:
        thread_generators.own.generator = generators[device]
        _run_replica(device, fn, args)

    run_in_threads(run, [f"xla:{device}" for device in range(count)])


def _check_start(start_method: str) -> None:
    if variable("PODLING_STORE"):
        raise RuntimeError("spawn: this process is already one of the replicas.")
    if ranks.is_spmd():
        raise RuntimeError(
            "spawn: SPMD drives all of a host's devices from one process. Call the function "
            "directly, or leave out use_spmd() and XLA_USE_SPMD."
        )
    tpu.require_one_slice(tpu_info.slice_count())
    if _engine.started() and (
        start_method == "fork" or _engine.platform() == "tpu" or job.process().count > 1
    ):
        raise RuntimeError(
            "spawn: this process has already started the xla runtime, which the replicas could "
            "then not start. Move every use of the device, torch_xla.device() and device_count() "
            "too, into the function that is launched. In a notebook, restart the kernel first."
        )


def spawn(
    fn: Function,
    args: Sequence[Any] = (),
    nprocs: int | None = None,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
) -> None:
    """Call `fn(ordinal, *args)` on every device, and return when all have finished.
    Under torchrun, which has started the processes, it runs this one's replicas."""
    if job.has_given_rank() and not variable("PODLING_STORE"):
        return _run_replicas(fn, args)
    if nprocs == 1:
        with job.standalone():
            fn(0, *args)
        return steps.sync(wait=True)
    host, hosts = plugins.host(), job.process().count
    if nprocs is not None and nprocs not in (host.device_count, host.device_count * hosts):
        found = f"nprocs is {nprocs}, but this host has {host.device_count} device(s)"
        if nprocs < host.device_count:
            raise ValueError(f"spawn: {found}. Pass None for all of them, or 1 for one.")
        warnings.warn(f"spawn: {found}, so that many replicas run.", stacklevel=2)
    if host.device_count * hosts == 1 and _engine.started():
        return spawn(fn, args, 1)
    _check_start(start_method)
    if job.current().is_dry_run:
        return _run_replicas(fn, args)

    if start_method == "fork" and host.process_count > 1:
        plugins.import_before_fork()
    work = (fn, args) if start_method == "fork" or _is_importable(fn) else _ByValue((fn, args))
    replica_processes.run(_run_replicas, work, host.process_count, daemon, start_method)


def launch(
    fn: Function,
    args: Sequence[Any] = (),
    start_method: str = "spawn",
    debug_single_process: bool = False,
) -> None:
    spawn(fn, args, 1 if debug_single_process else None, start_method=start_method)


class MpSerialExecutor:
    def run(self, fn: Callable[[], T]) -> T:
        """Call `fn` while no other replica of this host is calling one."""
        with exchange.host_lock():
            return fn()


class MpModelWrapper:
    """Holds a CPU model that forked replicas share, and that none of them changes."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def to(self, device: torch.device | str) -> torch.nn.Module:
        """A copy on the device. One tensor at a time passes through this host's memory.
        A model that is already there is this replica's own, and is returned itself."""
        tensors = (*self._model.parameters(), *self._model.buffers())
        on_xla = torch.device(device).type == "xla" and tensors
        if on_xla and all(is_xla(t) and t.device.index == index_of(device) for t in tensors):
            return self._model
        copies: dict[int, Any] = {}
        with exchange.host_lock():
            for tensor in tensors:
                moved = tensor.detach().to(device, copy=True)
                if is_xla(moved) and not ranks.is_spmd():
                    _engine.prefetch(moved)
                if isinstance(tensor, torch.nn.Parameter):
                    moved = torch.nn.Parameter(moved, tensor.requires_grad)
                copies[id(tensor)] = moved
        return copy.deepcopy(self._model, copies)
