"""Drives one worker process per backend through a workload, never more than one at a time."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent

# These would change what is computed, or spare the first step its compile.
DISTORTING_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16", "XLA_PERSISTENT_CACHE_PATH")


class WorkerError(RuntimeError):
    pass


@dataclass
class Measurement:
    """One workload on one backend. Times are in seconds."""

    host: list[float] = field(default_factory=list)
    step: list[float] = field(default_factory=list)
    first_step: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    late_compiles: int = 0
    loss: float = 0.0
    gradient_norms: list[float] = field(default_factory=list)
    float64_losses: list[float] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    version: str = ""


def measure(
    workload: str, pythons: dict[str, str], rounds: int, starts: int
) -> dict[str, Measurement]:
    """Measures each backend in `pythons`, which gives its interpreter."""
    measured = {backend: Measurement() for backend in pythons}
    for _ in range(starts - 1):
        for backend, python in pythons.items():
            with worker(workload, backend, python) as ask:
                measured[backend].first_step.append(ask("first_step")["seconds"])

    with contextlib.ExitStack() as stack:
        workers = {}
        for backend, python in pythons.items():
            ask = workers[backend] = stack.enter_context(worker(workload, backend, python))
            first = ask("first_step")
            measured[backend].first_step.append(first["seconds"])
            measured[backend].loss = first["loss"]
            measured[backend].gradient_norms = first["gradient_norms"]
            ask("warm_up")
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
            # Compiling everything again would double the minutes that torch-xla takes.
            if backend != "torch-xla":
                vars(measured[backend]).update(ask("train_in_float64"))
    return measured


@contextlib.contextmanager
def worker(workload: str, backend: str, python: str) -> Iterator[Callable[[str], dict[str, Any]]]:
    """Starts worker.py, and gives a function that sends it a request and waits for the reply."""
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            [python, str(HERE / "worker.py"), workload, backend],
            env=environment(backend, python),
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


def environment(backend: str, python: str) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in DISTORTING_VARIABLES}
    env |= {"PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    # OpenMP threads that spin while they wait slow PyTorch many times over on a busy machine.
    env.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    if backend == "torch-xla":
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
