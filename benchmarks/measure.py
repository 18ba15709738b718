"""Drives one worker process per backend through a workload, never more than one at a time."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# These would change what is computed, or what is kept between runs.
DISTORTING_VARIABLES = (
    "XLA_USE_BF16",
    "XLA_DOWNCAST_BF16",
    "XLA_PERSISTENT_CACHE_PATH",
    "XLA_PERSISTENT_CACHE_READ_ONLY",
    "PODLING_CACHE_MB",
)
PEERS = ("torch-xla", "torch-xla-openxla", "torchax")  # which need an older torch


class WorkerError(RuntimeError):
    pass


@dataclass
class Measurement:
    """One workload on one backend. Times are in seconds."""

    host: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    first_step: list[float] = field(default_factory=list)
    # The same in a second process, which has the disk cache of the first.
    second_start: list[float] = field(default_factory=list)
    compiles_at_second_start: int = 0
    peak_bytes: int = 0
    late_compiles: int = 0
    loss: float = 0.0
    second_loss: float = 0.0
    gradient_norms: list[float] = field(default_factory=list)
    float64_losses: list[float] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    version: str = ""


def measure(
    workload: str, pythons: dict[str, str], rounds: int, starts: int
) -> dict[str, Measurement]:
    """Measures each backend in `pythons`, which gives its interpreter.

    A peer that cannot run the workload is reported and left out.
    """
    measured = {backend: Measurement() for backend in pythons}
    for _ in range(starts - 1):
        for backend, python in pythons.items():
            with (
                tempfile.TemporaryDirectory() as cache,
                worker(workload, backend, python, cache) as ask,
            ):
                measured[backend].first_step.append(ask("first_step")["seconds"])

    with contextlib.ExitStack() as stack:
        workers = {}
        for backend, python in pythons.items():
            cache = stack.enter_context(tempfile.TemporaryDirectory())
            ask = workers[backend] = stack.enter_context(worker(workload, backend, python, cache))
            try:
                first = ask("first_step")
                vars(measured[backend]).update(ask("warm_up"))
            except WorkerError as error:
                if backend not in PEERS:
                    raise
                print(f"Left out: {str(error)[-2000:]}", file=sys.stderr)
                del measured[backend], workers[backend]
                continue
            measured[backend].first_step.append(first["seconds"])
            measured[backend].loss = first["loss"]
            measured[backend].gradient_norms = first["gradient_norms"]
            if backend == "podling":
                with worker(workload, backend, python, cache) as ask_again:
                    second = ask_again("first_step")
                measured[backend].second_start.append(second["seconds"])
                measured[backend].compiles_at_second_start = second["compiles"]
        order = list(workers)
        for _ in range(rounds):
            for backend in order:
                times = workers[backend]("timed_round")
                measured[backend].host += times["host"]
                measured[backend].step.append(times["step"])
            order.append(order.pop(0))  # so that no backend always goes first
        for backend, ask in workers.items():
            # Taken first, so that the float64 model does not count toward the peak memory.
            vars(measured[backend]).update(ask("totals"))
            # Compiling everything again would double the minutes that the others take.
            if backend in ("podling", "podling-capture", "cpu"):
                vars(measured[backend]).update(ask("train_in_float64"))
    return measured


@contextlib.contextmanager
def worker(
    workload: str, backend: str, python: str, cache: str
) -> Iterator[Callable[[str], dict[str, Any]]]:
    """Starts worker.py, and gives a function that sends it a request and waits for the reply."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [python, str(HERE / "worker.py"), workload, backend],
            env=environment(backend, python, cache),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            bufsize=0,
        ) as process,
    ):

        def ask(request: str) -> dict[str, Any]:
            assert process.stdin
            assert process.stdout
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(f"{request}\n".encode())
            if reply := process.stdout.readline():
                return json.loads(reply)
            status = process.wait()
            log.seek(0)
            raise WorkerError(
                f"{workload} on {backend}: the worker ended with status {status} "
                f"during {request}:\n{log.read()}"
            )

        try:
            yield ask
        finally:
            process.kill()


def environment(backend: str, python: str, cache: str) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in DISTORTING_VARIABLES}
    env |= {"PJRT_DEVICE": "CPU", "JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"}
    env["TORCHINDUCTOR_CACHE_DIR"] = cache
    if backend.startswith("podling"):
        env["XLA_PERSISTENT_CACHE_PATH"] = cache
    if backend in PEERS:
        # Podling's torch_xla may be on this path, and would hide the peer's.
        env.pop("PYTHONPATH", None)
        # torch-xla links libpython, which the loader finds only in a system-wide Python.
        query = "import sysconfig; print(sysconfig.get_config_var('LIBDIR'))"
        libraries = subprocess.check_output([python, "-c", query], text=True).strip()
        prepend(env, "LD_LIBRARY_PATH", libraries)
    prepend(env, "PYTHONPATH", str(HERE.parent / "examples"))
    return env


def prepend(env: dict[str, str], name: str, folder: str) -> None:
    env[name] = os.pathsep.join(filter(None, [folder, env.get(name)]))
