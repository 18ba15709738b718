"""Writes the shards, each with its table, and last the index. A table shows its shard finished."""

import collections
import contextlib
import dataclasses
import io
import json
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from podling import _urls
from podling._data import decoding, layout
from podling._data.cache import format_size, key_of, parse_size
from podling._data.catalog import UNFINISHED
from podling._packing import planning
from podling._packing.members import key_for, prepare
from podling._packing.options import Options
from podling._packing.planning import File
from podling._packing.progress import say, showing

MOST_SHARD_BYTES = 2 * 10**9  # a few are in memory at a time

_OWN_NAME = re.compile(r"(train|val|test)-\d{6}\.tar(\.json)?")
_THREADS = min(32, 8 + (os.cpu_count() or 1))  # for a mounted drive's delays, and for decoding
_TAR_OVERHEAD = 1792  # two headers, a label, and padding


@dataclasses.dataclass(frozen=True)
class _Shard:
    name: str
    files: list[File]
    plan: str  # a digest of all that decides its content


def _shards(files: list[File], numbers: dict[str, int], options: Options) -> Iterator[_Shard]:
    limit, sides = parse_size("--shard-size", options.shard_size), options.sides()
    if limit > MOST_SHARD_BYTES:
        raise ValueError(f"--shard-size may be at most {format_size(MOST_SHARD_BYTES)}.")
    resized = sides[0] * sides[-1] // 2 if sides else limit  # a guess at a JPEG's size
    splits: dict[str, list[list[File]]] = collections.defaultdict(list)
    filled: dict[str, int] = {}
    # Shuffled, so that each shard has all classes. Removing a file leaves earlier shards alone.
    for file in sorted(files, key=lambda file: key_of(options.seed, file.name)):
        size = _TAR_OVERHEAD + (
            min(file.size, resized) if decoding.is_image(file.name) else file.size
        )
        if filled.get(file.split, limit) + size > limit:
            splits[file.split].append([])
            filled[file.split] = 0
        splits[file.split][-1].append(file)
        filled[file.split] += size
    for split in sorted(splits, key=("train", "val", "test").index):
        for number, members in enumerate(splits[split]):
            content = [(file.version, numbers.get(file.label or "")) for file in members]
            yield _Shard(
                f"{split}-{number:06d}.tar", members, key_of(layout.VERSION, sides, content)
            )


class _Packer:
    def __init__(self, source: str, dest: str, options: Options, numbers: dict[str, int]) -> None:
        self.source, self.dest, self.options, self.numbers = source, dest, options, numbers

    def build(
        self, shard: _Shard, pool: ThreadPoolExecutor, advance: Callable[[int], None]
    ) -> tuple[io.BytesIO, list[str]]:
        buffer, skipped, sides = io.BytesIO(), [], self.options.sides()
        used: set[str] = set()
        prepared = pool.map(lambda it: prepare(f"{self.source}/{it.name}", sides), shard.files)
        with tarfile.open(fileobj=buffer, mode="w", encoding="utf-8") as archive:
            for file, member in zip(shard.files, prepared, strict=True):
                advance(file.size)
                if isinstance(member, ValueError):
                    if not self.options.skip_corrupt:
                        raise ValueError(f"{member} Or give --skip-corrupt. Packing then goes on.")
                    say(f"Skipping: {member}")
                    skipped.append(file.name)
                    continue
                key, members = key_for(file.name, used), [member]
                if file.label is not None:
                    members.append((layout.LABEL, b"%d" % self.numbers[file.label]))
                for field, content in members:
                    header = tarfile.TarInfo(f"{key}.{field}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
        return buffer, skipped

    def store(self, shard: _Shard, buffer: io.BytesIO, skipped: list[str]) -> bytes:
        url, content = _urls.join(self.dest, shard.name), buffer.getvalue()
        notes = {"plan": shard.plan, "size": len(content), "sha256": layout.sha256(content)}
        table, _ = layout.table_of(buffer, url, **notes, skipped=skipped)
        _urls.write(url, content)
        _urls.write(layout.table_url(url), table)
        return table

    def finished(self, shard: _Shard, present: dict[str, _urls.Details]) -> bytes | None:
        """The table of a shard that an earlier run has written."""
        name = layout.table_url(shard.name)
        if name not in present:
            return None
        table = _urls.read(_urls.join(self.dest, name))
        with contextlib.suppress(ValueError, KeyError):
            notes = json.loads(table)
            allowed = self.options.skip_corrupt or not notes["skipped"]
            if allowed and (notes["plan"], notes["size"]) == (
                shard.plan,
                present[shard.name]["size"],
            ):
                return table
        _urls.remove(_urls.join(self.dest, name))  # it must never vouch for the next shard
        return None


def _claim(dest: str, plan: str, options: Options) -> dict[str, _urls.Details]:
    """What `dest` holds, if it may be written to."""
    present = _urls.children(dest)
    taken = [name for name in present if name == layout.INDEX or _OWN_NAME.fullmatch(name)]
    if taken and UNFINISHED not in present and not options.overwrite:
        index = layout.read_index(dest)
        if not index or index.plan != plan:
            raise ValueError(
                f"{dest} already holds a dataset of other files or options ({taken[0]}). Choose "
                "another folder, or give --overwrite to replace it."
            )
    _urls.write(_urls.join(dest, UNFINISHED), json.dumps({"plan": plan}).encode())
    return present


def _summary(name: str, table: bytes) -> tuple[layout.Entry, list[str]]:
    notes = json.loads(table)
    sizes = (notes["size"], notes["size"], len(notes["samples"]))
    entry = layout.Entry(name, *sizes, notes["sha256"], len(table), layout.sha256(table))
    return entry, notes["skipped"]


def _write_shards(
    packer: _Packer, shards: list[_Shard], present: dict[str, _urls.Details]
) -> list[tuple[layout.Entry, list[str]]]:
    def found(shard: _Shard) -> tuple[layout.Entry, list[str]] | None:
        table = packer.finished(shard, present)
        return _summary(shard.name, table) if table else None

    def store(shard: _Shard, buffer: io.BytesIO, skipped: list[str]) -> None:
        done[shard.name] = _summary(shard.name, packer.store(shard, buffer, skipped))

    readers, writers = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(2)
    uploads: collections.deque[Future[None]] = collections.deque()
    try:
        done = {summary[0].name: summary for summary in readers.map(found, shards) if summary}
        if done:
            say(f"{len(done):,} of {len(shards):,} shards are there already.")
        missing = [shard for shard in shards if shard.name not in done]
        if missing:
            _urls.remove(_urls.join(packer.dest, layout.INDEX))
        with showing(sum(file.size for shard in missing for file in shard.files)) as advance:
            for shard in missing:
                uploads.append(writers.submit(store, shard, *packer.build(shard, readers, advance)))
                while len(uploads) > 2 or (uploads and shard is missing[-1]):
                    uploads.popleft().result()
    finally:
        readers.shutdown(cancel_futures=True)
        writers.shutdown()
    return [done[shard.name] for shard in shards]


def pack(source: _urls.Url, dest: _urls.Url, options: Options) -> layout.Index:
    source, dest = _urls.normalize(source), _urls.normalize(dest)
    if source == dest:
        raise ValueError(f"{dest} is the source. Give another folder for the shards.")
    _urls.children(dest)  # a missing bucket should not have to wait for a drive's listing
    files = planning.plan(source, dest, options, say)
    classes = planning.classes_of(files, options)
    numbers = {name: number for number, name in enumerate(classes or ())}
    shards = list(_shards(files, numbers, options))
    plan = key_of(classes, [(shard.name, shard.plan) for shard in shards])
    present = _claim(dest, plan, options)
    say(f"Packing {len(files):,} files ({format_size(sum(it.size for it in files))}) to {dest}")
    summaries = _write_shards(_Packer(source, dest, options, numbers), shards, present)

    splits: dict[str, list[layout.Entry]] = {}
    for entry, _ in summaries:
        splits.setdefault(entry.name.partition("-")[0], []).append(entry)
    index = layout.Index(splits, classes, plan, [name for _, names in summaries for name in names])
    current = {shard.name for shard in shards}
    for name in present:
        if (
            _OWN_NAME.fullmatch(name) and name.removesuffix(".json") not in current
        ) or re.fullmatch(rf"\.{_OWN_NAME.pattern}\.\w+\.partial", name):
            _urls.remove(_urls.join(dest, name))
    layout.write_index(dest, index)
    _urls.remove(_urls.join(dest, UNFINISHED))
    return index


def describe(index: layout.Index) -> str:
    lines = [
        f"{split}: {sum(it.samples for it in entries):,} samples in {len(entries):,} shard(s), "
        f"{format_size(sum(it.size for it in entries))}"
        for split, entries in index.splits.items()
    ]
    if index.classes:
        more = ", ..." if len(index.classes) > 10 else ""
        lines.append(f"{len(index.classes):,} classes: {', '.join(index.classes[:10])}{more}")
    else:
        lines.append("no labels")
    if index.skipped:
        lines.append(f"{len(index.skipped):,} corrupt file(s) skipped, listed in {layout.INDEX}")
    return "\n".join(lines).encode(errors="backslashreplace").decode()
