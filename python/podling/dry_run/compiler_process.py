"""The process that compiles for a dry run, and sums up each program."""

import collections
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from podling import _engine
from podling.dry_run import targets
from podling.dry_run.arrays import Array
from podling.dry_run.targets import Target
from podling.runtime import cuda_toolkit, plugins
from podling_host.base.environment import variable

_POLL_SECONDS = 0.2
_MOST_TEMPORARIES = 20
_UNNAMED = re.compile(rb"[\w-]+(\.\d+)+")  # such as dot.5
_COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute", "reduce-scatter")
# These only pass on, or look at, what another instruction has computed.
_PASSING_ON = {"bitcast", "call", "conditional", "get-tuple-element", "opt-barrier", "parameter"}
_PASSING_ON |= {"tuple", "while"}


def _summarize(found: dict[str, Any]) -> dict[str, Any]:
    collectives: collections.Counter[str] = collections.Counter()
    channels: set[tuple[str, int]] = set()
    origins: dict[Array, list[str]] = collections.defaultdict(list)
    instructions = found.pop("instructions")
    for opcode, types, fused, channel, origin in instructions:
        results = [Array(dtype, shape, shape) for dtype, shape in types]
        if opcode.endswith("-start"):  # its -done has the result
            continue
        name = opcode.removesuffix("-done")
        if name in _COLLECTIVES and (name, channel) not in channels:
            collectives[name] += sum(it.shard_bytes for it in results)
            channels.update([(name, channel)] if channel else [])
        if not fused and opcode not in _PASSING_ON:
            for it in results:
                origins[it].append(
                    "" if _UNNAMED.fullmatch(origin) else origin.decode(errors="replace")
                )
    largest = sorted(origins, key=lambda it: -it.shard_bytes)[:_MOST_TEMPORARIES]
    return found | {
        "flops": max(found.pop("cost").get("flops", 0), 0),
        "collective_bytes": dict(collectives),
        "has_loops": any(opcode == "while" for opcode, *_ in instructions),
        "computed": [(it, next(filter(None, origins[it]), "")) for it in largest],
    }


def _open(library: str, target: Target) -> _engine.OfflineCompiler:
    if not library:
        path = plugins._PLUGINS["CPU"].find()
        return _engine.OfflineCompiler(str(path), None, {"cpu_device_count": target.devices})
    options: dict[str, Any]
    if target.tpu is None:
        cuda_toolkit.prepare(library)
        # Slices, hosts in a slice, and devices on a host.
        topology = f"1x{target.devices // target.devices_per_host}x{target.devices_per_host}"
        options = {"topology": topology, "target_config": targets.gpu_config(target)}
        return _engine.OfflineCompiler(library, target.name, options)
    options = {"chips_per_host_bounds": list(target.tpu.host_chip_grid)}
    if target.tpu.generation in ("v4", "v5p"):  # the two cores of a chip are one device
        options["chip_config_name"] = "megacore"
    return _engine.OfflineCompiler(library, target.tpu.topology, options)


def _devices(compiler: _engine.OfflineCompiler, target: Target) -> list[Any]:
    devices = compiler.devices()
    if "coords" in devices[0].attributes:
        return [(it.id, it.process_index, it.kind, it.attributes) for it in devices]
    return [
        (number, number // target.devices_per_host, target.device_kind, attributes)
        for number, attributes in enumerate(target.device_attributes())
    ]


def _plan(compiler: _engine.OfflineCompiler, module: str, options: bytes) -> dict[str, Any]:
    """Answers as soon as XLA has dumped its plan for memory. The compile goes on in a thread."""
    compiling = ThreadPoolExecutor(1).submit(compiler.compile, module, options)
    while not wait([compiling], _POLL_SECONDS).done:
        for path in Path().glob("*after_optimizations.hlo.pb"):
            if found := _engine.analyze_dump(path.read_bytes()):
                return found | {"planned": True}
    return compiling.result()


def _whole(compiler: _engine.OfflineCompiler, module: str, options: bytes) -> dict[str, Any]:
    try:
        return compiler.compile(module, options)
    except RuntimeError as error:
        # The GPU's compiler has finished by then, but counts no cost without a device.
        if "GetCostAnalysis" not in str(error):
            raise
        (path,) = Path().glob("*after_optimizations.hlo.pb")
        return _engine.analyze_dump(path.read_bytes()) or {}


def _dumped_text() -> str:
    """The largest, since a compiler may make small programs of its own."""
    paths = Path().glob("*after_optimizations.txt")
    path = max(paths, key=lambda it: it.stat().st_size, default=None)
    return path.read_text(encoding="utf-8", errors="replace") if path else ""


def _serve(library: str, name: str, descriptor: str, dumps: str, *wanted: str) -> None:
    """`wanted` may hold "plan", to stop at the plan for memory, and "text", for optimized HLO."""
    target = targets.parse(name)
    connection = Connection(int(descriptor))
    if wanted:
        os.chdir(dumps)  # XLA would split a path at its spaces
        flags = [variable("XLA_FLAGS") or "", "--xla_dump_to=.", "--xla_dump_hlo_as_proto"]
        os.environ["XLA_FLAGS"] = " ".join(flags + ["--xla_dump_hlo_as_text"] * ("text" in wanted))
    compiler = _open(library, target)
    while True:
        question = connection.recv()  # raises once the script has gone
        for path in filter(Path.is_file, Path(dumps).iterdir()):
            path.unlink()
        try:
            if not question:
                answer: Any = _devices(compiler, target)
            else:
                found = (_plan if "plan" in wanted else _whole)(compiler, *question)
                answer = _summarize(found) | {"hlo": _dumped_text() if "text" in wanted else ""}
        except RuntimeError as error:
            answer = str(error)
        connection.send(answer)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
