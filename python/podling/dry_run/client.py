"""A client for the engine that compiles programs, keeps the shapes of arrays, and runs nothing."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from podling import _engine
from podling.dry_run import arrays, targets
from podling.dry_run.compiler import Compiler, CompilerError
from podling.dry_run.journal import Journal
from podling.dry_run.programs import Program, Programs
from podling.export import bytecode

# Labels, masks and counters can be read back. Weights are not worth the host's memory.
_MOST_KEPT_BYTES = 1 << 18
_MOST_RUNS = 20_000

_DTYPES = {element: getattr(torch, name) for name, element in bytecode.ELEMENTS.items()}


@dataclass
class Buffer:
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    known: bytes | None = None
    consumed: bool = False

    def is_deleted(self) -> bool:
        return self.consumed


class Executable:
    def __init__(self, client: "Client", program: Program, devices: list[int]) -> None:
        self._client, self._program, self._devices = client, program, devices

    @property
    def temporary_bytes(self) -> int:
        return self._program.temporary_bytes

    def result_shardings(self) -> list[bytes]:
        return self._program.shardings

    def run(self, arguments: list[list[Buffer]], keep: list[int]) -> list[list[Buffer]]:
        client, program = self._client, self._program
        if next(client.runs) == _MOST_RUNS:
            client.programs.finish()
            client.journal.end("endless", f"{_MOST_RUNS:,}")
        client.programs.before_run(program)
        taken = {id(shards[0]): shards[0].nbytes for shards in arguments}
        client.journal.add(
            "run",
            program=program.number,
            idle_bytes=_engine.memory_stats(self._devices[0])[0] - sum(taken.values()),
            copied_bytes=sum(arguments[i][0].nbytes for i in keep),
        )
        for i in set(program.signature.aliased).difference(keep):
            arguments[i][0].consumed = True
        results = [Buffer(it.dtype, it.shard_shape, it.shard_bytes) for it in program.results]
        if program.signature.has_status:
            results[-1].known = bytes(4)
        return [[it] * len(self._devices) for it in results]


class _Copy:
    """Moves a row into or out of a stack. It is in no report, and XLA need not see it."""

    temporary_bytes = 0

    def __init__(self, signature: _engine.Signature) -> None:
        self._aliased, (self._result,) = signature.aliased, arrays.arrays_of(signature.results)

    def run(self, arguments: list[list[Buffer]], _keep: list[int]) -> list[list[Buffer]]:
        for i in self._aliased:
            arguments[i][0].consumed = True
        return [[Buffer(self._result.dtype, self._result.shape, self._result.shard_bytes)]]


def _placeholder(dtype: str, value: float) -> bytes:
    kind = _DTYPES[dtype]
    if kind.is_floating_point or kind.is_complex:
        element = torch.tensor([value], dtype=torch.float64, device="cpu").to(kind)
        return bytes(element.view(torch.uint8).tolist())
    whole = int(value) if math.isfinite(value) else 0
    size = kind.itemsize
    return (bool(whole) if dtype == "i1" else whole % 256**size).to_bytes(size, "little")


def _fill(data: memoryview, element: bytes) -> None:
    block = element * (1 << 16)
    for start in range(0, len(data), len(block)):
        data[start : start + len(block)] = block[: len(data) - start]


class Client:
    """It plays the target's first host, or among replicas the first replica."""

    compiler_version = ""  # nothing goes into the disk cache

    def __init__(self, journal: Journal, on_unknown_read: Callable[[int], None]) -> None:
        self.journal, self._on_unknown_read = journal, on_unknown_read
        target = targets.parse(journal.settings.target)
        compiler = Compiler(journal, target)
        self.platform, self.memory_bytes = target.platform, target.memory_bytes
        # The CPU's compiler does not know the target's kernels, so it gets their portable forms.
        self.compiles_kernels = compiler.name != "cpu"
        self.programs = Programs(journal, compiler, target)
        self.runs = itertools.count()
        try:
            devices = compiler.devices()
        except CompilerError as error:
            journal.end("compiler", str(error))
        if _engine.mode() == _engine.Mode.REPLICAS:
            devices = [(id, number, *rest) for number, (id, _, *rest) in enumerate(devices)]  # type: ignore[misc]
        self.global_devices = [_engine.DeviceInfo(*it) for it in devices]
        self.process_index = self.global_devices[0].process_index
        self.local_devices = [
            it for it in self.global_devices if it.process_index == self.process_index
        ]

    def upload(self, data: memoryview, dtype: str, shape: list[int], _device: int) -> Buffer:
        known = bytes(data) if data.nbytes <= _MOST_KEPT_BYTES else None
        return Buffer(dtype, tuple(shape), data.nbytes, known)

    def download(self, buffer: Buffer, data: memoryview) -> None:
        if buffer.known is not None:
            data[:] = buffer.known
            return
        self._on_unknown_read(data.nbytes)
        _fill(data, _placeholder(buffer.dtype, self.journal.settings.placeholder))

    def compile(
        self, module: str, options: bytes, device_ids: list[int], signature: _engine.Signature
    ) -> Executable | _Copy:
        if signature.only_copies:
            return _Copy(signature)
        devices = [i for i, it in enumerate(self.local_devices) if it.id in device_ids]
        return Executable(self, self.programs.add(module, options, signature), devices)
