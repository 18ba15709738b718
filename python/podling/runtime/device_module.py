"""`torch.xla`, through which checkpointing, `fork_rng` and autocast reach the device."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from podling import _engine
from podling._engine import current_device as current_device
from podling._engine import started as is_initialized  # noqa: F401
from podling.runtime import amp as amp
from podling.runtime import devices, memory, steps
from podling.runtime.devices import Device, index_of
from podling.runtime.devices import device_count as device_count
from podling.runtime.streams import Event, Stream, current_stream, set_stream, stream  # noqa: F401

# torch.utils.checkpoint saves the generator only if this is true. Generators need no client.
_initialized = True
# By device: the peak when it was last reset, if less was in use. XLA cannot forget it.
_stale_peaks: dict[int, int] = {}


def is_available() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def set_device(device: Device) -> None:
    _engine.set_device(index_of(device))


@contextmanager
def device(device: Device) -> Iterator[None]:
    """Make `device` this thread's default for a while."""
    previous = _engine.exchange_device(index_of(device))
    try:
        yield
    finally:
        _engine.exchange_device(previous)


def synchronize(device: Device = None) -> None:
    steps.sync(wait=True)


def empty_cache() -> None:
    """Give back the memory that the CPU device keeps for its next step."""
    _engine.trim_heap()


default_stream = current_stream


def memory_allocated(device: Device = None) -> int:
    """Once the work so far has run, as a script for CUDA expects."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device = None) -> int:
    peak = memory_stats(device)["allocated_bytes.all.peak"]
    if _stale_peaks.get(index_of(device)) == peak:
        warnings.warn(
            "max_memory_allocated: XLA cannot reset its peak, and the work since the reset has not "
            "passed it, so this is only an upper bound. Measure smaller work first.",
            stacklevel=2,
        )
    return peak


def reset_peak_memory_stats(device: Device = None) -> None:
    """Later peaks are exact once they pass the present one, and until then upper bounds."""
    info = _memory_info(device)
    peak = info["peak_bytes_used"]
    _stale_peaks[index_of(device)] = peak if peak > info["bytes_used"] else -1


reset_max_memory_allocated = reset_peak_memory_stats


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def _memory_info(device: Device) -> dict[str, int]:
    synchronize(device)
    return memory.get_memory_info(device)


def memory_stats(device: Device = None) -> dict[str, int]:
    info = _memory_info(device)
    values = {"current": info["bytes_used"], "peak": info["peak_bytes_used"]}
    kinds = ("allocated", "active", "reserved")
    return {f"{kind}_bytes.all.{when}": it for kind in kinds for when, it in values.items()}


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free bytes, and all."""
    info = _memory_info(device)
    return max(info["bytes_limit"] - info["bytes_used"], 0), info["bytes_limit"]


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    total_memory: int


def get_device_properties(device: Device = None) -> DeviceProperties:
    limit = memory.get_memory_info(device)["bytes_limit"]
    return DeviceProperties(_engine.local_devices()[index_of(device)].kind, limit)


def get_device_name(device: Device = None) -> str:
    return get_device_properties(device).name


def _generator(device: Device) -> torch.Generator:
    return _engine.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    _generator(None).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    devices.manual_seed(seed)


def initial_seed() -> int:
    return _generator(None).initial_seed()


def get_rng_state(device: Device = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    _generator(device).set_state(new_state.cpu())


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
