"""The compiler of a dry run. It has a process of its own, which has no network."""

import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from podling.dry_run.journal import Journal
from podling.dry_run.targets import Target
from podling_host.base.environment import variable
from podling_host.cluster import tpu_flags
from podling_host.cluster.tpu_types import TpuType

# With the sandbox's proxy, libtpu could ask the cloud's metadata server.
_WITHHELD = re.compile(r"PODLING_.*|TPU_.*|(?i:.*_proxy)")
# libtpu plans a program's memory first, and then takes many times as long to make its code. For a
# longer program than this it is stopped in between.
_LONGEST_WHOLE_LINES = 5_000
# Llama steps of 3 and of 32 layers have 27 and 28 KiB of code for each line, on v5e.
_CODE_BYTES_A_LINE = 28 << 10


class CompilerError(RuntimeError):
    pass


def _library(target: Target) -> str | None:
    has_compiler = target.tpu is None or target.tpu.topology
    path = target.plugin.find() if has_compiler else None
    return path and os.path.abspath(path)


def _cpu_variables() -> dict[str, str]:
    # The CPU's code never runs, and the plan for memory is made before LLVM has its turn.
    # The analysis spares the copies of weights, as it does on the CPU device.
    flags = "--xla_backend_optimization_level=0 --xla_cpu_copy_insertion_use_region_analysis"
    # Left to itself, the CPU would gather every split weight first, and reduce all gradients last.
    flags += " --xla_cpu_enable_concurrency_optimized_scheduler=false"
    flags += " --xla_disable_hlo_passes=cpu-all-reduce-combiner"
    return {"XLA_FLAGS": f"{variable('XLA_FLAGS') or ''} {flags}"}


def _cuda_variables() -> dict[str, str]:
    # XLA builds the graphs of attention with cuDNN, which comes with torch.
    spec = find_spec("nvidia")
    roots = (spec and spec.submodule_search_locations) or ()
    folders = [str(it) for root in roots for it in sorted(Path(root).glob("*/lib"))]
    return {
        "CUDA_VISIBLE_DEVICES": "",  # a GPU of this host is not the target, and may be busy
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [*folders, variable("LD_LIBRARY_PATH")])),
        # Autotuning times its candidates on a device.
        "XLA_FLAGS": f"{variable('XLA_FLAGS') or ''} --xla_gpu_autotune_level=0",
    }


def _tpu_variables(tpu: TpuType, library: str, logs: Path) -> dict[str, str]:
    return {
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "LIBTPU_INIT_ARGS": tpu_flags.init_args(tpu.generation, library),
        "TPU_ACCELERATOR_TYPE": tpu.accelerator_type,
        "TPU_LOG_DIR": str(logs),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }


class Compiler:
    def __init__(self, journal: Journal, target: Target) -> None:
        library = None if journal.settings.estimate else _library(target)
        if library is None:
            self.name, variables = "cpu", _cpu_variables()
        elif target.tpu:
            self.name, variables = "libtpu", _tpu_variables(target.tpu, library, journal.folder)
        else:
            self.name, variables = "cuda", _cuda_variables()
        journal.add("start", compiler=self.name)
        self._folder = journal.folder
        self._log = journal.folder / "compiler.log"
        self._command = [sys.executable, "-m", "podling.dry_run.compiler_process"]
        self._command += [library or "", target.name]
        kept = {k: v for k, v in os.environ.items() if not _WITHHELD.fullmatch(k)}
        self._variables = kept | variables
        self._stops_early = self.name == "libtpu" and not journal.settings.whole
        # Only the text tells what cuDNN's calls compute.
        self._dumps_text = journal.settings.keeps_hlo or self.name == "cuda"
        self._lock = threading.Lock()
        self._server: tuple[subprocess.Popen[bytes], Connection] | None = None

    def devices(self) -> list[tuple[int, int, str, dict[str, Any]]]:
        """The id, host, kind and attributes of each device, by id."""
        with self._lock:
            return list(self._ask())

    def compile(self, module: str, options: bytes) -> dict[str, Any]:
        lines = module.count("\n")
        with self._lock:
            if not self._stops_early or lines <= _LONGEST_WHOLE_LINES:
                return dict(self._ask(module, options))
            # A compile cannot be cancelled, so this one gets a process that ends with it.
            self._stop()
            self._server = self._start("plan")
            try:
                found = dict(self._ask(module, options))
            finally:
                self._stop()
        return found | {"code_bytes": lines * _CODE_BYTES_A_LINE} if "planned" in found else found

    def _start(self, *wanted: str) -> tuple[subprocess.Popen[bytes], Connection]:
        dumps = [tempfile.mkdtemp(dir=self._folder), *wanted, *["text"] * self._dumps_text]
        ours, theirs = socket.socketpair()
        with theirs, self._log.open("wb") as log:
            process = subprocess.Popen(
                [*self._command, str(theirs.fileno()), *dumps],
                env=self._variables,
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )
        return process, Connection(ours.detach())

    def _stop(self) -> None:
        if self._server:
            (process, connection), self._server = self._server, None
            process.kill()
            process.wait()
            connection.close()

    def _ask(self, *question: Any) -> Any:
        process, connection = self._server = self._server or self._start()
        try:
            connection.send(question)
            answer = connection.recv()
        except (EOFError, OSError):
            status = process.wait()
            log = self._log.read_text(errors="replace")[-2000:]
            cause = " This host may have too little memory." if status == -9 else ""
            raise CompilerError(f"its process ended with status {status}.{cause}\n{log}") from None
        if isinstance(answer, str):
            raise CompilerError(answer)
        return answer
