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

# A second, of a chip's memory and of its links, from the makers' data sheets.
_GIGABYTES = {
    "h100": (3350, 450),
    "h100 hosts": (3350, 400),  # a ring enters each through its eight links of 400 Gb/s
    "v2": (700, 248),
    "v3": (900, 328),
    "v4": (1200, 300),
    "v5e": (819, 200),
    "v5p": (2765, 600),
    "v6e": (1640, 400),
    "7x": (7380, 600),
}


@dataclass(frozen=True)
class Rates:
    """The most that one device does in a second."""

    flops: float  # in bfloat16
    traffic: float  # bytes to and from its memory
    network: float  # bytes one way, over all its links


@dataclass(frozen=True)
class Target:
    name: str
    chips: int
    devices: int
    devices_per_host: int
    memory_bytes: int  # of a device
    bf16_flops: float  # a second, of a device
    device_kind: str
    tpu: tpu_types.TpuType | None = None

    @property
    def rates(self) -> Rates:
        gpus = "h100" if self.devices == self.devices_per_host else "h100 hosts"
        memory, network = _GIGABYTES[self.tpu.generation if self.tpu else gpus]
        unit = 1e9 * self.chips / self.devices
        return Rates(self.bf16_flops, memory * unit, network * unit)

    @property
    def platform(self) -> str:
        return "tpu" if self.tpu else "cuda"

    @property
    def hardware(self) -> str:
        return "TPU" if self.tpu else "GPU"

    @property
    def plugin(self) -> plugins._Plugin:
        return plugins._PLUGINS[self.platform.upper()]

    def device_attributes(self) -> list[dict[str, Any]]:
        if self.tpu:
            return tpu_types.device_attributes(self.tpu)
        return [{"compute_capability": "9.0"}] * self.devices


def _h100s(count: int) -> Target:
    memory_bytes = int(_H100["device_memory_size"])
    return Target(
        f"h100-{count}", count, count, min(count, 8), memory_bytes, 989e12, "NVIDIA H100 80GB HBM3"
    )


_GPUS = {it.name: it for it in map(_h100s, (1, 2, 4, 8, 16, 32, 64, 128, 256))}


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
    if gpu := _GPUS.get(name.strip().lower()):
        return gpu
    tpu = tpu_types.find(name)
    if tpu is None:
        raise ValueError(
            f"{name!r} is not a known target. The GPUs are {', '.join(_GPUS)}. "
            f"The TPUs are {tpu_types.known()}."
        )
    return Target(
        tpu.name,
        tpu.chips,
        tpu.devices,
        tpu.devices_per_host,
        tpu.hbm_bytes,
        tpu.bf16_flops,
        tpu.device_kind,
        tpu,
    )
