"""Tests that need processes of their own. All cases of a job share one start.

job = Job(__file__, "fork", devices=4)

@job
def test_something():  # runs on every replica
"""

import functools
import importlib
import os
import runpy
import socket
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

from torch.multiprocessing import start_processes

import torch_xla
from podling.job import network, shutdown

PATHS = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2] / "examples")]


def environment(**variables):
    inherited = os.environ.get("PYTHONPATH")
    paths = os.pathsep.join([*PATHS, inherited] if inherited else PATHS)
    fixed = {"PJRT_DEVICE": "CPU", "OMP_NUM_THREADS": "1", "PYTHONPATH": paths}
    # Each replica compiles for itself, and most of that time is LLVM's.
    fixed["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    return {**os.environ, **fixed, **{name: str(value) for name, value in variables.items()}}


def run_script(*arguments, timeout=400, **variables):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=timeout
    )


class Job:
    """`how` is fork, threads, spmd, or hosts: SPMD over two processes."""

    def __init__(self, file, how, devices, **variables):
        self.file, self.how, self.devices, self.cases = file, how, devices, {}
        self.variables = variables

    def __call__(self, case):
        self.cases[case.__name__] = case

        def test():
            outcomes, log = self.outcomes
            found = [
                text for name, text in outcomes.items() if name.startswith(f"{case.__name__}.")
            ]
            assert not any(found), "\n".join(found)
            assert len(found) == {"spmd": 1, "hosts": 2}.get(self.how, self.devices), log

        return test

    @functools.cached_property
    def outcomes(self):
        each = self.devices if self.how == "threads" else 1
        with tempfile.TemporaryDirectory() as folder:
            try:
                log = run_script(
                    *(__file__, self.file, self.how, self.devices, folder),
                    CPU_NUM_DEVICES=self.devices,
                    PODLING_DEVICES_PER_PROCESS=each,
                    **self.variables,
                ).stderr
            except subprocess.TimeoutExpired as error:
                log = f"timed out: {error.stderr}"
            return {path.name: path.read_text() for path in Path(folder).iterdir()}, log


def _run_cases(ordinal, cases, folder):
    for name, case in cases.items():
        failure = ""
        try:
            case()
        except Exception:
            failure = f"on replica {ordinal}: {traceback.format_exc()}"
        Path(folder, f"{name}.{ordinal}").write_text(failure)


def _run_host(rank, cases, folder):
    os.environ["RANK"] = str(rank)
    _run_cases(rank, cases, folder)
    shutdown.leave_job()


def main(file, how, devices, folder):
    jobs = [it for it in runpy.run_path(file).values() if type(it).__name__ == "Job"]
    (cases,) = [job.cases for job in jobs if (job.how, job.devices) == (how, int(devices))]
    importlib.import_module("torch._dynamo")  # optimizers would, for seconds in each process
    if how == "spmd":
        _run_cases(0, cases, folder)
    elif how == "hosts":
        listener = socket.create_server(("127.0.0.1", 0))
        os.environ["PODLING_STORE"] = f"127.0.0.1:{listener.getsockname()[1]}"
        os.environ.update(XLA_USE_SPMD="1", WORLD_SIZE="2", CPU_NUM_DEVICES=str(int(devices) // 2))
        hosts = start_processes(_run_host, (cases, folder), 2, join=False, start_method="fork")
        _store = network.serve(listener)
        while not hosts.join():
            pass
    else:
        torch_xla.launch(_run_cases, (cases, folder), "fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
