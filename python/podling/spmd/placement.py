"""Lays a mesh over the chips' grid, so that its collectives travel between neighbours."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

Point = tuple[int, ...]  # core, x, y, z


def _path(sizes: Sequence[int]) -> list[Point]:
    """Back and forth through a box, as an ox ploughs. Along the longest side first, so that
    the path through a box that is two wide ends beside its start."""
    path: list[Point] = [(0,) * len(sizes)]
    for axis in (0, *sorted(range(1, len(sizes)), key=lambda axis: -sizes[axis])):
        path = [
            (*point[:axis], step, *point[axis + 1 :])
            for step in range(sizes[axis])
            for point in (path[::-1] if step % 2 else path)
        ]
    return path


def _block(sizes: Sequence[int], count: int) -> Point:
    """The box of `count` points that one mesh axis gets."""
    divisors = ([d for d in range(size, 0, -1) if size % d == 0] for size in sizes)
    fitting = (box for box in itertools.product(*divisors) if math.prod(box) == count)

    def cost(box: Point) -> tuple[int, bool, int]:
        # Whole sides of the grid leave neighbours for the other axes too.
        cuts = any(1 < side < size for side, size in zip(box, sizes, strict=True))
        return -box[0], cuts, max(box)

    return min(fitting, key=cost)


def arrange(devices: Mapping[int, Mapping[str, Any]], shape: Sequence[int]) -> list[int]:
    """The numbers of one slice's devices, in the mesh's row-major order."""
    if not all("coords" in it for it in devices.values()):
        return list(devices)
    points = np.array([(it.get("core_on_chip", 0), *it["coords"]) for it in devices.values()])
    points -= points.min(0)
    sizes = points.max(0) + 1
    at = dict(zip(map(tuple, points.tolist()), devices, strict=True))
    if len(at) < len(devices):
        return list(devices)
    if len(at) < sizes.prod():  # only some of a grid's chips
        return [at[point] for point in _path(sizes.tolist()) if point in at]

    # Each axis, from the last, steps through a box of the boxes of the axes after it.
    placed, stride = np.zeros_like(points[:1]), np.ones_like(sizes)
    for count in reversed(shape):
        box = _block((sizes // stride).tolist(), count)
        placed = np.concatenate([placed + stride * step for step in _path(box)])
        stride = stride * box
    return [at[tuple(point)] for point in placed.tolist()]
