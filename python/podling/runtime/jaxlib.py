"""The CPU client for several processes: jaxlib's, whose collectives run over Gloo.

It is started without jax.distributed, which would look for a cloud's metadata server.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jaxlib import _jax, version, xla_client

from podling import _engine
from podling.job import job, network, shutdown
from podling.job.messages import Messages

_DTYPES = {
    "i1": np.bool_,
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"i{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "bf16": ml_dtypes.bfloat16,
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "complex<f32>": np.complex64,
    "complex<f64>": np.complex128,
}
# The watchdog watches the processes. jaxlib's own watch would abort them with no traceback.
_NO_HEARTBEAT = 10**6
_SECONDS_TO_START = 900
_SECONDS_TO_LEAVE = 10


@functools.lru_cache(maxsize=4096)
def _abstract(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    return jax.core.ShapedArray(shape, dtype)


@functools.cache
def _on(device: Any) -> Any:
    return jax.sharding.SingleDeviceSharding(device)


def _put(array: np.ndarray[Any, Any], device: Any) -> Any:
    # jaxlib may still be reading after it returns, so it gets a copy of its own.
    with jax.enable_x64():
        abstract = _abstract(array.shape, array.dtype)
        return _jax.batched_device_put(
            abstract, _on(device), [array.copy()], [device], enable_x64=True
        )


class Executable:
    def __init__(self, loaded: Any, devices: Sequence[Any]) -> None:
        self._loaded = loaded
        self.temporary_bytes = loaded.get_compiled_memory_stats().temp_size_in_bytes
        # jaxlib wants each argument's shards as one array, and does not look at how it is split.
        self._together = jax.sharding.NamedSharding(
            jax.sharding.Mesh(devices, "all"), jax.sharding.PartitionSpec()
        )

    def result_shardings(self) -> list[bytes]:
        return [sharding.SerializeToString() for sharding in self._loaded.get_output_shardings()]

    def serialize(self) -> bytes:
        return bytes(self._loaded.client.serialize_executable(self._loaded))

    def _join(self, shards: list[Any]) -> Any:
        if len(shards) == 1:
            return shards[0]
        return _jax.ArrayImpl(shards[0].aval, self._together, shards, True, _skip_checks=True)

    def run(self, arguments: list[list[Any]], keep: list[int]) -> list[list[Any]]:
        for i in keep:  # jaxlib consumes every aliased argument
            arguments[i] = [_put(np.asarray(shard), shard.device) for shard in arguments[i]]
        running = self._loaded.execute_sharded([self._join(shards) for shards in arguments])
        results: list[list[Any]] = running.disassemble_into_single_device_arrays()
        for shard in results[0]:
            shard.block_until_ready()
        return results


class Client:
    platform = "cpu"
    compiler_version = f"jaxlib {version.__version__}"

    def __init__(self, device_count: int) -> None:
        process, host, told = job.process(), job.own_address(), Messages(job.store(), "jaxlib")
        if process.rank == 0:
            with network.listen(host, 0) as free:
                address = f"[{host}]" if ":" in host else host
                address += f":{free.getsockname()[1]}"
            self._service = _jax.get_distributed_runtime_service(
                address, process.count, _NO_HEARTBEAT, _SECONDS_TO_START, _SECONDS_TO_LEAVE
            )
            told.put(0, address.encode())
        self._coordinator = _jax.get_distributed_runtime_client(
            told.get([0])[0].decode(),
            process.rank,
            init_timeout=_SECONDS_TO_START,
            shutdown_timeout=_SECONDS_TO_LEAVE,
            heartbeat_timeout=_NO_HEARTBEAT,
            missed_heartbeat_callback=lambda _status: None,
            shutdown_on_destruction=False,
        )
        _engine.outlive_jaxlib_coordinator()
        self._coordinator.connect()
        self._client = _jax.get_tfrt_cpu_client(
            distributed_client=self._coordinator,
            node_id=process.rank,
            num_nodes=process.count,
            collectives=_jax.make_gloo_tcp_collectives(self._coordinator, hostname=host),
            num_devices=device_count,
        )
        self._local = self._client.local_devices()
        self._by_id = {device.id: device for device in self._client.devices()}
        self.process_index = self._client.process_index()
        self.global_devices = [
            _engine.DeviceInfo(id, device.process_index, device.device_kind, {})
            for id, device in sorted(self._by_id.items())
        ]
        self.local_devices = [
            info for info in self.global_devices if info.process_index == self.process_index
        ]
        shutdown.before_leaving_job(self._close)

    def _close(self) -> None:
        with contextlib.suppress(RuntimeError):  # a rank that is gone has been reported
            self._coordinator.shutdown()

    def upload(self, data: memoryview, dtype: str, shape: list[int], device: int) -> Any:
        return _put(np.frombuffer(data, _DTYPES[dtype]).reshape(shape), self._local[device])

    def download(self, array: Any, data: memoryview) -> None:
        np.frombuffer(data, array.dtype).reshape(array.shape)[...] = np.asarray(array)

    def compile(
        self, module: str, options: bytes, device_ids: list[int], _: _engine.Signature
    ) -> Executable:
        devices = [self._by_id[id] for id in device_ids]
        parsed = xla_client.CompileOptions.ParseFromString(options)
        return Executable(self._client.compile_and_load(module, devices, parsed), devices)

    def load(self, serialized: bytes, options: bytes, device_ids: list[int]) -> Executable:
        devices = [self._by_id[id] for id in device_ids]
        parsed = xla_client.CompileOptions.ParseFromString(options)
        listed = xla_client.DeviceList(tuple(devices))
        return Executable(self._client.deserialize_executable(serialized, listed, parsed), devices)
