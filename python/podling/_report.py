"""Where tensors really are, read from their buffers."""

import collections
import html
import io
import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from podling import _engine, _job, _ranks, _spmd
from podling._devices import is_xla

LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class TensorReport:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    spec: tuple[Any, ...]  # for each dimension: None, a mesh axis, or a tuple of them
    shard_shape: tuple[int, ...]
    shard_bytes: int
    holders: tuple[tuple[int, ...], ...]  # for each shard, the devices that have it
    hosts: tuple[int, ...]
    large_and_replicated: bool


def _size(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} GiB"


def _ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 2 else ",".join(map(str, s)) for s in spans)


def _host_of(device: int) -> int:
    return _engine.global_devices()[device].process_index // _job.process().local_count


def _table(rows: Sequence[Sequence[str]], **options: Any) -> Table:
    table = Table(*rows[0], **options)
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    return table


@dataclass(frozen=True)
class ShardingReport:
    tensors: tuple[TensorReport, ...]
    bytes_per_device: dict[int, int]

    def _tables(self) -> list[list[list[str]]]:
        tensors = [["Tensor", "Shape", "Spec", "Shard", "Each", "Hosts", "Devices of each shard"]]
        for it in self.tensors:
            shown = [_ranges(devices) for devices in it.holders]
            shown = shown if len(shown) <= 8 else [*shown[:3], "...", shown[-1]]
            spec = str(it.spec) if len(it.holders) > 1 else "replicated"
            cells = it.name, list(it.shape), spec + " (!)" * it.large_and_replicated
            cells += list(it.shard_shape), _size(it.shard_bytes), _ranges(it.hosts)  # type: ignore[assignment]
            tensors.append([*map(str, cells), " | ".join(shown)])
        devices = [["Device", "Host", "Bytes"]]
        devices += [[str(d), str(_host_of(d)), _size(n)] for d, n in self.bytes_per_device.items()]
        return [tensors, devices]

    def _advice(self) -> str:
        flagged = [it for it in self.tensors if it.large_and_replicated]
        if not flagged:
            return ""
        return (
            f"(!) Every device holds all of {len(flagged)} large tensor(s), "
            f"{_size(sum(it.shard_bytes for it in flagged))} in all. To split one, call "
            "mark_sharding with a dimension that the mesh axis divides."
        )

    def __str__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=240, force_jupyter=False, color_system=None)
        for rows in self._tables():
            console.print(_table(rows))
        return (text.getvalue() + self._advice()).rstrip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            return "<tr>" + "".join(f"<{tag}>{html.escape(c)}</{tag}>" for c in cells) + "</tr>"

        tables = (
            "<table>" + row(head, "th") + "".join(row(cells, "td") for cells in body) + "</table>"
            for head, *body in self._tables()
        )
        return "".join(tables) + f"<p>{html.escape(self._advice())}</p>"


def _named_tensors(source: Any, name: str = "") -> list[tuple[str, torch.Tensor]]:
    prefix = f"{name}." if name else ""
    if isinstance(source, torch.Tensor):
        return [(name or "tensor", source)]
    if isinstance(source, torch.nn.Module):
        source = dict(itertools.chain(source.named_parameters(), source.named_buffers()))
    elif isinstance(source, torch.optim.Optimizer):
        state = _named_tensors(source.state_dict()["state"], name)
        return [(key, tensor) for key, tensor in state if is_xla(tensor)]  # steps stay on the CPU
    if isinstance(source, Mapping):
        items: Iterable[tuple[Any, Any]] = source.items()
    elif isinstance(source, Iterable) and not isinstance(source, str | bytes):
        items = [
            item
            if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)
            else (i, item)
            for i, item in enumerate(source)
        ]
    else:
        return []
    return [found for key, item in items for found in _named_tensors(item, f"{prefix}{key}")]


def _spec(sharding: _engine.Sharding | None, rank: int) -> tuple[Any, ...]:
    if sharding is None:
        return (None,) * rank
    names: Sequence[Any] = sharding.axis_names or range(len(sharding.mesh_shape))
    entries = [tuple(names[axis] for axis in axes) for axes in sharding.axes]
    return tuple(entry[0] if len(entry) == 1 else entry or None for entry in entries)


def _inspect(name: str, tensor: torch.Tensor, large_bytes: int) -> TensorReport:
    sharding, element_bytes, buffers = _engine.placement(tensor)
    device_id, shard_shape = buffers[0]
    if _ranks.is_spmd():
        holders = tuple(map(tuple, _spmd.holders(sharding).values()))
    else:
        holders = (([info.id for info in _engine.global_devices()].index(device_id),),)
    size = math.prod(shard_shape) * element_bytes
    return TensorReport(
        name,
        tuple(tensor.shape),
        tensor.dtype,
        _spec(sharding, tensor.dim()),
        tuple(shard_shape),
        size,
        holders,
        tuple(sorted({_host_of(device) for devices in holders for device in devices})),
        len(holders) == 1 and len(holders[0]) > 1 and size >= large_bytes,
    )


def sharding_report(model_or_tensors: Any, large_bytes: int = LARGE_BYTES) -> ShardingReport:
    """How a module's, an optimizer's or any nested tensors are split, and where the parts are.
    It runs pending work and uploads what is still on the host."""
    named = _named_tensors(model_or_tensors)
    if not named:
        raise ValueError(
            f"sharding_report: found no tensors in a {type(model_or_tensors).__name__}."
        )
    for name, tensor in named:
        if not is_xla(tensor):
            raise ValueError(f"sharding_report: {name} is on {tensor.device}. Move it to 'xla'.")
    reports, counted = [], set()
    totals: collections.Counter[int] = collections.Counter()
    for name, tensor in named:
        if tensor.numel() == 0:
            continue
        reports.append(report := _inspect(name, tensor, large_bytes))
        if (key := (tensor.data_ptr(), tensor.numel())) not in counted:  # tied weights count once
            counted.add(key)
            totals.update({d: report.shard_bytes for devices in report.holders for d in devices})
    return ShardingReport(tuple(reports), dict(sorted(totals.items())))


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
        counts, devices = [1], list(range(len(_engine.global_devices())))
    elif tiled:
        counts, devices = ([int(n) for n in tiled[i].split(",")] for i in (1, 2))
        counts = counts[:-1] if tiled[3] else counts
    if not (tiled or sharding.strip() == "{replicated}") or len(devices) % math.prod(counts):
        raise ValueError(
            "visualize_sharding: expected '{replicated}' or a sharding such as "
            f"'{{devices=[2,2]0,1,2,3}}', but got {sharding!r}."
        )
    copies = len(devices) // math.prod(counts)
    kind = _engine.platform().upper()
    cells = [
        Text(
            f"{kind} {_ranges(devices[i : i + copies])}",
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
    placed = _engine.placement(_spmd.unwrap("visualize_tensor_sharding", t))
    return visualize_sharding(_spmd.hlo_text(placed[0]), **kwargs)
