"""Where tensors really are, read from their buffers."""

import collections
import hashlib
import html
import io
import itertools
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

from podling import _engine
from podling.job import job, topology
from podling.job.messages import Messages
from podling.runtime import ranks
from podling.runtime.devices import is_xla
from podling.spmd.sharding import holders as holders_of
from podling_host.base.sizes import size_text

LARGE_BYTES = 1 << 20
SECONDS_FOR_OTHERS = 10.0

_waited_for: set[str] = set()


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
    host_shards: tuple[tuple[int, ...], ...] = ()  # for each of `hosts`, places in `holders`


def ranges(numbers: Iterable[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    spans = [[number for _, number in run] for _, run in runs]
    return ",".join(f"{s[0]}-{s[-1]}" if len(s) > 2 else ",".join(map(str, s)) for s in spans)


def _joined(cells: Sequence[str]) -> str:
    return " | ".join(cells if len(cells) <= 8 else [*cells[:3], "...", cells[-1]])


@dataclass(frozen=True)
class ShardingReport:
    tensors: tuple[TensorReport, ...]
    bytes_per_device: dict[int, int]
    host_of_device: dict[int, int] = field(default_factory=dict)
    silent_hosts: tuple[int, ...] = ()  # they made no report, so their figures are inferred

    @property
    def bytes_per_host(self) -> dict[int, int]:
        totals: collections.Counter[int] = collections.Counter()
        for device, size in self.bytes_per_device.items():
            totals[self.host_of_device.get(device, 0)] += size
        return dict(sorted(totals.items()))

    def _holdings(self) -> list[list[str]]:
        hosts, sizes = self.bytes_per_host, self.bytes_per_device
        if len(hosts) <= 1:
            rows = [[str(d), ranges(hosts), size_text(size)] for d, size in sizes.items()]
            return [["Device", "Host", "Bytes"], *rows]
        rows = [["Host", "Devices", "Most on a device", "Bytes", "From"]]
        for host, total in hosts.items():
            own = [device for device in sizes if self.host_of_device[device] == host]
            most = max(sizes[device] for device in own)
            source = "inferred" if host in self.silent_hosts else "its buffers"
            rows.append([str(host), ranges(own), size_text(most), size_text(total), source])
        return rows

    def _tables(self) -> list[list[list[str]]]:
        tensors = [["Tensor", "Shape", "Spec", "Shard", "Each", "Hosts", "Devices of each shard"]]
        has_hosts = len(set(self.host_of_device.values())) > 1
        tensors[0] += ["Shards of each host"] * has_hosts
        for it in self.tensors:
            spec = str(it.spec) if len(it.holders) > 1 else "replicated"
            cells = [it.name, str(list(it.shape)), spec + " (!)" * it.large_and_replicated]
            cells += [str(list(it.shard_shape)), size_text(it.shard_bytes), ranges(it.hosts)]
            cells += [_joined([ranges(devices) for devices in it.holders])]
            cells += [_joined([ranges(shards) for shards in it.host_shards])] * has_hosts
            tensors.append(cells)
        return [tensors, self._holdings()]

    def _advice(self) -> str:
        lines = []
        if flagged := [it for it in self.tensors if it.large_and_replicated]:
            lines.append(
                f"(!) Every device holds all of {len(flagged)} large tensor(s), "
                f"{size_text(sum(it.shard_bytes for it in flagged))} in all. To split one, call "
                "mark_sharding."
            )
        if self.silent_hosts:
            lines.append(
                f"Host {ranges(self.silent_hosts)} did not report on these tensors. To read every "
                "host's buffers, call this on all: xm.master_print(podling.sharding_report(model))"
            )
        return "\n".join(lines)

    def __str__(self) -> str:
        text = io.StringIO()
        console = Console(file=text, width=240, force_jupyter=False, color_system=None)
        for head, *body in self._tables():
            table = Table(*head)
            for cells in body:
                table.add_row(*map(Text, cells))
            console.print(table)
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


def _inspect(
    name: str, tensor: torch.Tensor, hosts: Mapping[int, int], large_bytes: int
) -> tuple[TensorReport, dict[int, int]]:
    """With the bytes of each of this process's buffers, by device."""
    sharding, element_bytes, buffers = _engine.placement(tensor)
    sizes = {topology.number_of(id): math.prod(shape) * element_bytes for id, shape in buffers}
    holders = list(holders_of(sharding).values()) if ranks.is_spmd() else [list(sizes)]
    shards: dict[int, set[int]] = {}
    for shard, devices in enumerate(holders):
        for device in devices:
            shards.setdefault(hosts[device], set()).add(shard)
    size = max(sizes.values())
    report = TensorReport(
        name,
        tuple(tensor.shape),
        tensor.dtype,
        _spec(sharding, tensor.dim()),
        tuple(buffers[0][1]),
        size,
        tuple(map(tuple, holders)),
        tuple(sorted(shards)),
        len(holders) == 1 and len(holders[0]) > 1 and size >= large_bytes,
        tuple(tuple(sorted(shards[host])) for host in sorted(shards)),
    )
    return report, sizes


def _measure(named: Sequence[tuple[str, torch.Tensor]], large_bytes: int) -> ShardingReport:
    hosts = dict.fromkeys(topology.local_numbers(), ranks.host_index())
    if ranks.is_spmd():
        hosts = dict(enumerate(ranks.hosts()))
    reports, counted = [], set()
    totals: collections.Counter[int] = collections.Counter()
    for name, given in named:
        tensor = getattr(given, "_local_tensor", given)  # of a DTensor
        report, sizes = _inspect(name, tensor, hosts, large_bytes)
        reports.append(report)
        if (key := (tensor.data_ptr(), tensor.numel())) not in counted:  # tied weights count once
            counted.add(key)
            totals.update(sizes)
    return ShardingReport(tuple(reports), dict(sorted(totals.items())), hosts)


def _gather(subject: str, own: Any) -> list[Any]:
    """What the processes have measured of `subject` in time. Only some may be calling this."""
    process = job.process()
    if process.count == 1:
        return [own]
    # Named by subject and not by count, so that a call that the others skip disturbs no later one.
    name = f"report/{hashlib.sha256(subject.encode()).hexdigest()}"
    messages, seconds = Messages(job.store(), name), SECONDS_FOR_OTHERS * (name not in _waited_for)
    _waited_for.add(name)
    messages.put(process.rank, json.dumps(own).encode())
    return list(map(json.loads, messages.poll(range(process.count), seconds).values()))


def _add_other_hosts(own: ShardingReport, pooled: Sequence[Any]) -> ShardingReport:
    measured = {device: size for reading in pooled for device, size in reading}
    # All shards of a tensor have one size.
    expected = max(own.bytes_per_device.values())
    sizes = {device: measured.get(device, expected) for device in own.host_of_device}
    silent = {host for device, host in own.host_of_device.items() if device not in measured}
    return ShardingReport(own.tensors, sizes, own.host_of_device, tuple(sorted(silent)))


def sharding_report(model_or_tensors: Any, large_bytes: int = LARGE_BYTES) -> ShardingReport:
    """How a module's, an optimizer's or any nested tensors are split, and where the parts are.
    It runs pending work and uploads what is still on the host. Under SPMD on several hosts, call
    it on all: it waits some seconds for their figures, and infers those that do not come."""
    named = _named_tensors(model_or_tensors)
    if not named:
        raise ValueError(
            f"sharding_report: found no tensors in a {type(model_or_tensors).__name__}."
        )
    for name, tensor in named:
        if not is_xla(tensor):
            raise ValueError(f"sharding_report: {name} is on {tensor.device}. Move it to 'xla'.")
    named = [(name, tensor) for name, tensor in named if tensor.numel()]
    own = _measure(named, large_bytes)
    if not (ranks.is_spmd() and named and len(topology.numbers_by_process()) > 1):
        return own
    subject = repr([(it.name, it.shape, it.shard_bytes, it.holders) for it in own.tensors])
    pooled = _gather(subject, list(own.bytes_per_device.items()))
    if dict(enumerate(ranks.hosts())) != own.host_of_device:  # some have only now said which
        own = _measure(named, large_bytes)
    return _add_other_hosts(own, pooled)
