"""The compiler of a dry run. It has a process of its own, which can do without a network."""

import collections
import functools
import os
import re
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from podling import _engine, _plugins, _tpu_types
from podling._environment import variable
from podling._fit.journal import Journal
from podling._fit.signature import parse_type

_WITHOUT_NETWORK = ["unshare", "--map-root-user", "--net"]
_MOST_TEMPORARIES = 20
_UNNAMED = re.compile(rb"[\w-]+(\.\d+)+")  # such as dot.5
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
# These only pass on, or look at, what another instruction has computed.
_PASSING_ON = {"bitcast", "call", "conditional", "get-tuple-element", "opt-barrier", "parameter"}
_PASSING_ON |= {"tuple", "while"}


class CompilerError(RuntimeError):
    pass


def _can_drop_network() -> bool:
    try:
        return subprocess.run([*_WITHOUT_NETWORK, "true"], capture_output=True).returncode == 0
    except OSError:
        return False


def _variables(libtpu: str | None, tpu: _tpu_types.TpuType, logs: Path) -> dict[str, str]:
    kept = {k: v for k, v in os.environ.items() if not k.startswith(("PODLING_", "TPU_"))}
    if not libtpu:
        # The CPU's code never runs, and the plan for memory is made before LLVM has its turn.
        return kept | {
            "XLA_FLAGS": f"{variable('XLA_FLAGS') or ''} --xla_backend_optimization_level=0"
        }
    return kept | {
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_ACCELERATOR_TYPE": tpu.accelerator_type,
        "TPU_LOG_DIR": str(logs),
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
    }


class Compiler:
    def __init__(self, journal: Journal, tpu: _tpu_types.TpuType) -> None:
        wanted = tpu.topology and not journal.settings.estimate
        libtpu = _plugins._PLUGINS["TPU"].find() if wanted else None
        isolated = bool(libtpu) and _can_drop_network()
        journal.add("start", libtpu=bool(libtpu), isolated=isolated)
        self._log = journal.folder / "compiler.log"
        self._lock = threading.Lock()
        ours, theirs = socket.socketpair()
        command = [sys.executable, "-m", __name__, libtpu or "", tpu.name, str(theirs.fileno())]
        with theirs, self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [*_WITHOUT_NETWORK, *command] if isolated else command,
                env=_variables(libtpu, tpu, journal.folder),
                pass_fds=[theirs.fileno()],
                stdout=log,
                stderr=log,
            )
        self._connection = Connection(ours.detach())

    def devices(self) -> list[tuple[int, int, str, dict[str, Any]]]:
        """The id, host, kind and attributes of each device, by id."""
        return list(self._ask())

    def compile(self, module: str, options: bytes) -> dict[str, Any]:
        return dict(self._ask(module, options))

    def _ask(self, *question: Any) -> Any:
        try:
            with self._lock:
                self._connection.send(question)
                answer = self._connection.recv()
        except (EOFError, OSError):
            status = self._process.wait()
            log = self._log.read_text(errors="replace")[-2000:]
            cause = " This host may have too little memory." if status == -9 else ""
            raise CompilerError(f"its process ended with status {status}.{cause}\n{log}") from None
        if isinstance(answer, str):
            raise CompilerError(answer)
        return answer


def _summarize(found: dict[str, Any]) -> dict[str, Any]:
    collectives: collections.Counter[str] = collections.Counter()
    channels: set[tuple[str, int]] = set()
    origins: dict[str, list[str]] = collections.defaultdict(list)
    array_of = functools.cache(parse_type)
    instructions = found.pop("instructions")
    for opcode, results, fused, channel, origin in instructions:
        if opcode.endswith("-start"):  # its -done has the result
            continue
        name = opcode.removesuffix("-done")
        if name in _COLLECTIVES and (name, channel) not in channels:
            collectives[name] += sum(array_of(it).shard_bytes for it in results)
            channels.update([(name, channel)] if channel else [])
        if not fused and opcode not in _PASSING_ON:
            for it in results:
                origins[it].append(
                    "" if _UNNAMED.fullmatch(origin) else origin.decode(errors="replace")
                )
    largest = sorted(origins, key=lambda it: -array_of(it).shard_bytes)[:_MOST_TEMPORARIES]
    return found | {
        "flops": max(found.pop("cost").get("flops", 0), 0),
        "collective_bytes": dict(collectives),
        "has_loops": any(opcode == "while" for opcode, *_ in instructions),
        "computed": [(it, next(filter(None, origins[it]), "")) for it in largest],
    }


def _open(libtpu: str, tpu: _tpu_types.TpuType) -> _engine.OfflineCompiler:
    if not libtpu:
        path = _plugins._PLUGINS["CPU"].find()
        return _engine.OfflineCompiler(str(path), None, {"cpu_device_count": tpu.devices})
    options: dict[str, Any] = {"chips_per_host_bounds": list(tpu.host_chip_grid)}
    if tpu.generation in ("v4", "v5p"):  # the two cores of a chip are one device
        options["chip_config_name"] = "megacore"
    return _engine.OfflineCompiler(libtpu, tpu.topology, options)


def _devices(compiler: _engine.OfflineCompiler, tpu: _tpu_types.TpuType) -> list[Any]:
    devices = compiler.devices()
    if "coords" in devices[0].attributes:
        return [(it.id, it.process_index, it.kind, it.attributes) for it in devices]
    return [
        (number, number // tpu.devices_per_host, tpu.device_kind, attributes)
        for number, attributes in enumerate(_tpu_types.device_attributes(tpu))
    ]


def _serve(libtpu: str, target: str, descriptor: str) -> None:
    tpu = _tpu_types.parse(target)
    connection = Connection(int(descriptor))
    compiler = _open(libtpu, tpu)
    while True:
        question = connection.recv()  # raises once the script has gone
        try:
            answer = (
                _summarize(compiler.compile(*question)) if question else _devices(compiler, tpu)
            )
        except RuntimeError as error:
            connection.send(str(error))
        else:
            connection.send(answer)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
