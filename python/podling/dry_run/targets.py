"""The devices that a dry run can compile for: every TPU type, and H100s."""

from dataclasses import dataclass
from typing import Any

from podling.runtime import plugins
from podling_host.cluster import tpu_types

# The fields of XLA's GpuDeviceInfoProto, for an H100 SXM5.
_H100 = {
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "clock_rate_ghz": 1.98,
    "core_count": 132,
    "device_memory_size": 81_008 << 20,
    "fpus_per_core": 128,
    "l2_cache_size": 50 << 20,
    "memory_bandwidth": 3_352_320_000_000,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "threads_per_warp": 32,
}

# From the makers' data sheets: a chip's kind as PJRT reports it, and its bytes of memory; and in a
# second, its teraflops in bfloat16 and the gigabytes of its memory and of its links.
_H100_CHIP = ("NVIDIA H100 80GB HBM3", int(_H100["device_memory_size"]), 989, 3350)
_CHIPS = {
    "h100": (*_H100_CHIP, 450),
    "h100 hosts": (*_H100_CHIP, 400),  # a ring enters each through its eight links of 400 Gb/s
    "v2": ("TPU v2", 16 << 30, 46, 700, 248),
    "v3": ("TPU v3", 32 << 30, 123, 900, 328),
    "v4": ("TPU v4", 32 << 30, 275, 1200, 300),
    "v5e": ("TPU v5 lite", 16 << 30, 197, 819, 200),
    "v5p": ("TPU v5", 95 << 30, 459, 2765, 600),
    "v6e": ("TPU v6 lite", 32 << 30, 918, 1640, 400),
    "7x": ("TPU7x", 192 << 30, 2307, 7380, 600),
}


@dataclass(frozen=True)
class Rates:
    """The most that one device does in a second."""

    flops: float  # in bfloat16
    traffic: float  # bytes to and from its memory
    network: float  # bytes one way, over all its links


class Target:
    """A TPU, or with none that many H100s."""

    def __init__(self, name: str, chips: int, tpu: tpu_types.TpuType | None = None) -> None:
        self.name, self.chips, self.tpu = name, chips, tpu
        self.platform, self.hardware = ("tpu", "TPU") if tpu else ("cuda", "GPU")
        self.plugin = plugins._PLUGINS[self.platform.upper()]
        self.devices = tpu.devices if tpu else chips
        self.devices_per_host = tpu.devices_per_host if tpu else min(chips, 8)
        gpus = "h100" if self.devices == self.devices_per_host else "h100 hosts"
        kind, memory, teraflops, traffic, network = _CHIPS[tpu.generation if tpu else gpus]
        each = self.devices // chips
        self.device_kind = kind
        self.memory_bytes = memory // each  # of a device
        self.rates = Rates(teraflops * 1e12 / each, traffic * 1e9 / each, network * 1e9 / each)

    def device_attributes(self) -> list[dict[str, Any]]:
        if self.tpu:
            return tpu_types.device_attributes(self.tpu)
        return [{"compute_capability": "9.0"}] * self.devices


_GPUS = {f"h100-{count}": count for count in (1, 2, 4, 8, 16, 32, 64, 128, 256)}


def gpu_config(target: Target) -> str:
    """An xla.GpuTargetConfigProto as text, with which XLA compiles without a device."""
    facts = " ".join(f"{name}: {value}" for name, value in _H100.items())
    return (
        f'platform_name: "CUDA" device_description_str: "{target.device_kind}" '
        f"gpu_device_info {{ {facts} cuda_compute_capability {{ major: 9 }} }} "
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 10 }"
    )


def larger_than(target: Target) -> list[Target]:
    """Those of its family, ascending."""
    family = target.name.partition("-")[0]
    names = [it for it in (*_GPUS, *tpu_types.TYPES) if it.partition("-")[0] == family]
    return [it for it in map(parse, names) if it.devices > target.devices]


def parse(name: str) -> Target:
    if tpu := tpu_types.find(name):
        return Target(tpu.name, tpu.chips, tpu)
    if (gpus := name.strip().lower()) in _GPUS:
        return Target(gpus, _GPUS[gpus])
    raise ValueError(
        f"{name!r} is not a known target. The GPUs are {', '.join(_GPUS)}. "
        f"The TPUs are {tpu_types.known()}."
    )
