"""The TPU types that Google Cloud offers, and the shape of each."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

Grid = tuple[int, int, int]


@dataclass(frozen=True)
class _Generation:
    counted: int  # a type's name counts cores or chips: this many for each chip
    devices: int  # of a chip
    compiler_name: str | None
    grids: str


_SQUARES = "4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x4x12 4x8x8 8x8x8 8x8x12 8x8x16 8x16x16"
_GENERATIONS = {
    "v2": _Generation(2, 2, None, "2x2 4x4 8x8 8x16 16x16"),
    "v3": _Generation(2, 2, None, f"2x2 {_SQUARES} 16x32 32x32"),
    "v4": _Generation(2, 1, "v4", _CUBES),
    "v5e": _Generation(1, 1, "v5e", f"1x1 2x2 2x4 {_SQUARES}"),
    "v5p": _Generation(2, 1, "v5", f"{_CUBES} 16x16x16 16x16x24"),
    "v6e": _Generation(1, 1, "v6e", f"1x1 2x2 2x4 {_SQUARES}"),
    "7x": _Generation(2, 2, "tpu7x", f"{_CUBES} 16x16x16"),
}


@dataclass(frozen=True)
class TpuType:
    name: str  # v5e-16
    accelerator_type: str  # as gcloud spells it: v5litepod-16
    generation: str  # v5e
    chips: int
    hosts: int
    devices: int
    devices_per_host: int
    chip_grid: Grid
    host_chip_grid: Grid  # the chips of one host
    host_grid: Grid
    topology: str | None  # its name for libtpu's offline compiler


def _describe(generation: str, shape: str) -> TpuType:
    facts = _GENERATIONS[generation]
    x, y, z = [*map(int, shape.split("x")), 1][:3]
    chips = x * y * z
    # A v5e or v6e of up to eight chips is one host. Every other host has four.
    own = (x, y, z) if facts.counted == 1 and chips <= 8 else (2, 2, 1)
    name = f"{'tpu' * (generation == '7x')}{generation}-{chips * facts.counted}"
    return TpuType(
        name=name,
        accelerator_type=name.replace("v5e", "v5litepod"),
        generation=generation,
        chips=chips,
        hosts=chips // math.prod(own),
        devices=chips * facts.devices,
        devices_per_host=math.prod(own) * facts.devices,
        chip_grid=(x, y, z),
        host_chip_grid=own,
        host_grid=(x // own[0], y // own[1], z // own[2]),
        topology=facts.compiler_name and f"{facts.compiler_name}:{shape}",
    )


_ALL = [_describe(name, shape) for name, it in _GENERATIONS.items() for shape in it.grids.split()]
TYPES = {it.name: it for it in _ALL}


def find(name: str) -> TpuType | None:
    return TYPES.get(name.strip().lower().replace("v5litepod", "v5e"))


def known() -> str:
    return "; ".join(
        f"{family}-" + ", -".join(it.name.partition("-")[2] for it in types)
        for family, types in itertools.groupby(_ALL, lambda it: it.name.partition("-")[0])
    )


def parse(name: str) -> TpuType:
    if found := find(name):
        return found
    raise ValueError(f"{name!r} is not a known TPU type. The known ones are {known()}.")


def _points(grid: Grid) -> list[tuple[int, ...]]:
    """With x changing fastest."""
    return [point[::-1] for point in itertools.product(*map(range, reversed(grid)))]


def device_attributes(tpu: TpuType) -> list[dict[str, Any]]:
    """Each device's place in the grid, host after host."""
    return [
        {
            "coords": [h * n + c for h, n, c in zip(host, tpu.host_chip_grid, chip, strict=True)],
            "core_on_chip": core,
        }
        for host in _points(tpu.host_grid)
        for chip in _points(tpu.host_chip_grid)
        for core in range(tpu.devices // tpu.chips)
    ]
