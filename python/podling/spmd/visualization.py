"""Draws which devices hold which part of a tensor."""

import math
import re
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from podling import _engine
from podling.job import topology
from podling.runtime import tpu_info
from podling.spmd import sharding
from podling.spmd.report import ranges

_COLORS = ("#1f5f8b", "#a1501a", "#2e7d32", "#8e2f5c", "#5b4b9e", "#00796b", "#7a5c00", "#546e7a")


def visualize_sharding(
    sharding: str,
    use_color: bool = True,
    scale: float = 1.0,
    min_width: int = 9,
    max_width: int = 80,
) -> Table:
    """Draw the grid of a sharding as XLA prints it. Dimensions after the first go across."""
    tiled = re.fullmatch(
        r"\{devices=\[([\d,]+)\]([\d,]+)( last_tile_dim_replicate)?\}", sharding.strip()
    )
    if sharding.strip() == "{replicated}":
        counts, devices = [1], list(range(topology.count()))
    elif tiled:
        counts, devices = ([int(n) for n in tiled[i].split(",")] for i in (1, 2))
        counts = counts[:-1] if tiled[3] else counts
    if not (tiled or sharding.strip() == "{replicated}") or len(devices) % math.prod(counts):
        raise ValueError(
            "visualize_sharding: expected '{replicated}' or a sharding such as "
            f"'{{devices=[2,2]0,1,2,3}}', but got {sharding!r}."
        )
    copies = len(devices) // math.prod(counts)
    kind = tpu_info.device_type()
    cells = [
        Text(
            f"{kind} {ranges(devices[i : i + copies])}",
            f"white on {_COLORS[n % len(_COLORS)]}" * use_color,
        )
        for n, i in enumerate(range(0, len(devices), copies))
    ]
    across = len(cells) if len(counts) == 1 else len(cells) // counts[0]
    table = Table(show_header=False, show_lines=True)
    for _ in range(across):
        table.add_column(
            justify="center", min_width=min(round(min_width * scale), max_width // across)
        )
    for start in range(0, len(cells), across):
        table.add_row(*cells[start : start + across])
    Console().print(table)
    return table


def visualize_tensor_sharding(t: torch.Tensor, **kwargs: Any) -> Table:
    """Draw which devices hold which part of the tensor."""
    placed = _engine.placement(sharding.unwrap("visualize_tensor_sharding", t))
    return visualize_sharding(sharding.hlo_text(placed[0]), **kwargs)
