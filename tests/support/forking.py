"""Runs each piece of code in a fork of one interpreter, as a framework takes long to import."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
import time
import warnings
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Client, Listener
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

EXAMPLES = Path(__file__).parents[2] / "examples" / "frameworks"
OFFLINE = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1, "MOSAICML_PLATFORM": "false"}
PATIENCE = 900


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass
class Run:
    folder: Path
    output: str

    def steps(self):
        """For each process, what `_note_step` saw at each step of its optimizer."""
        paths = sorted(self.folder.glob("steps.*"))
        return [[json.loads(line) for line in path.read_text().splitlines()] for path in paths]

    def assert_steady(self, processes, last, until=None):
        """So many processes trained on xla with no fallback, and their `last` steps and whatever
        came between those compiled nothing. A second run begins after step `until`."""
        assert len(self.steps()) == processes
        for steps in self.steps():
            assert {step["device"] for step in steps} == {"xla"}
            assert steps[-1]["fallbacks"] == []
            compiles = [step["compiles"] for step in steps[:until]]
            assert compiles[-1] == compiles[-last - 1] > 0, compiles


@contextmanager
def interpreter(imports, launcher=(), **variables):
    """Yields `run(code, **variables)`. The code sees `imports` and works in a new folder."""
    from support.jobs import (
        environment,  # it imports torch_xla, which the frameworks do for themselves
    )

    with tempfile.TemporaryDirectory() as root:
        address = f"{root}/socket"
        command = [*launcher, sys.executable, __file__, address, imports]
        server = subprocess.Popen(command, env=environment(**OFFLINE, **variables))

        def run(code, **variables):
            folder = Path(tempfile.mkdtemp(dir=root))
            connection.send((textwrap.dedent(code), folder, variables))
            status, output = connection.recv(), (folder / "output").read_text()
            assert status == 0, output
            return Run(folder, output)

        try:
            while not os.path.exists(f"{address}.ready"):
                assert server.poll() is None, f"could not import {imports}"
                time.sleep(0.1)
            with Client(address) as connection:
                yield run
            server.wait(PATIENCE)
        finally:
            server.terminate()
            server.wait()


def _note_step(optimizer, *_):
    note = {"device": optimizer.param_groups[0]["params"][0].device.type}
    if note["device"] == "xla":
        from podling import FallbackWarning
        from torch_xla.debug import metrics

        warnings.simplefilter("error", FallbackWarning)  # for what follows the last step
        note["compiles"] = metrics.counter_value("UncachedCompile") or 0
        note["fallbacks"] = metrics.executed_fallback_ops()
    with open(f"steps.{os.getpid()}", "a") as file:
        print(json.dumps(note), file=file)


def _run(names, code, folder, variables):
    os.setpgrp()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.chdir(folder)
    output = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    for descriptor in (1, 2):
        os.dup2(output, descriptor)
    os.environ.update({name: str(value) for name, value in variables.items()})
    register_optimizer_step_post_hook(_note_step)
    exec(code, names)


def _serve(address, imports):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    sys.path.insert(0, str(EXAMPLES))
    names = {}
    exec(f"import torch._dynamo, {imports}", names)
    with Listener(address) as listener:
        Path(f"{address}.ready").touch()
        with listener.accept() as connection, suppress(EOFError):
            while request := connection.recv():
                fork = multiprocessing.get_context("fork")
                process = fork.Process(target=_run, args=(names, *request))
                process.start()
                try:
                    process.join(PATIENCE)
                finally:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                connection.send(process.exitcode)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
    os._exit(0)  # unloading the frameworks takes seconds
