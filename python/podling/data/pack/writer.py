"""Writes the shards, each with its table, and last the index. A table shows its shard finished."""

import collections
import contextlib
import dataclasses
import io
import json
import os
import tarfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from podling.data import decoding, layout
from podling.data.cache import key_of
from podling.data.catalog import UNFINISHED
from podling.data.layout import PACKED_NAME
from podling.data.pack import planning
from podling.data.pack.levels import LazyLevels
from podling.data.pack.members import key_for, prepare
from podling.data.pack.options import Options
from podling.data.pack.planning import File
from podling.data.pack.progress import log, progress_bar
from podling_host.base.sizes import decimal_size, parse_size
from podling_host.storage import urls

MOST_SHARD_BYTES = 2 * 10**9  # a few are in memory at a time

_THREADS = min(32, 8 + (os.cpu_count() or 1))  # for a mounted drive's delays, and for decoding
_TAR_OVERHEAD = 1792  # two headers, a label, and padding

_Summary = tuple[layout.Entry, list[str]]  # of a stored shard, with the files that were skipped


@dataclasses.dataclass(frozen=True)
class _Shard:
    name: str
    files: list[File]
    plan: str  # a digest of all that decides its content


def _shards(files: list[File], numbers: dict[str, int], options: Options) -> Iterator[_Shard]:
    limit, sides = parse_size("--shard-size", options.shard_size), options.sides()
    if limit > MOST_SHARD_BYTES:
        raise ValueError(f"--shard-size may be at most {decimal_size(MOST_SHARD_BYTES)}.")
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


def _summary(name: str, table: bytes) -> _Summary:
    notes = json.loads(table)
    sizes = (notes["size"], notes["size"], len(notes["samples"]))
    entry = layout.Entry(name, *sizes, notes["sha256"], len(table), layout.sha256(table))
    return entry, notes["skipped"]


class _Packer:
    def __init__(
        self, source: str, dest: str, options: Options, numbers: dict[str, int], scale: LazyLevels
    ) -> None:
        self.source, self.dest, self.options, self.numbers = source, dest, options, numbers
        self.scale = scale

    def _levels(self) -> list[float]:
        return list(self.scale.levels() or ())

    def build(
        self, shard: _Shard, pool: ThreadPoolExecutor, advance: Callable[[int], None]
    ) -> tuple[io.BytesIO, dict[str, Any]]:
        """The shard, and notes for its table."""
        buffer, sides = io.BytesIO(), self.options.sides()
        notes: dict[str, Any] = {"plan": shard.plan, "skipped": []}
        used: set[str] = set()
        urls = [f"{self.source}/{file.name}" for file in shard.files]
        prepared = pool.map(lambda url: prepare(url, sides, self.scale.levels), urls)
        with tarfile.open(fileobj=buffer, mode="w", encoding="utf-8") as archive:
            for file, member in zip(shard.files, prepared, strict=True):
                advance(file.size)
                if isinstance(member, ValueError):
                    if not self.options.skip_corrupt:
                        raise ValueError(f"{member} Or give --skip-corrupt. Packing then goes on.")
                    log(f"Skipping: {member}")
                    notes["skipped"].append(file.name)
                    continue
                if member.is_deep:
                    notes["levels"] = self._levels()
                key, members = key_for(file.name, used), [(member.field, member.content)]
                if file.label is not None:
                    members.append((layout.LABEL, b"%d" % self.numbers[file.label]))
                for field, content in members:
                    header = tarfile.TarInfo(f"{key}.{field}")
                    header.size = len(content)
                    archive.addfile(header, io.BytesIO(content))
        return buffer, notes

    def store(self, shard: _Shard, buffer: io.BytesIO, notes: dict[str, Any]) -> _Summary:
        url, content = urls.join(self.dest, shard.name), buffer.getvalue()
        digest = layout.sha256(content)
        table, _ = layout.table_of(buffer, url, **notes, size=len(content), sha256=digest)
        urls.write(url, content)
        urls.write(layout.table_url(url), table)
        return _summary(shard.name, table)

    def finished(self, shard: _Shard, present: dict[str, urls.Details]) -> _Summary | None:
        """If an earlier run has written this shard."""
        name = layout.table_url(shard.name)
        if name not in present:
            return None
        table = urls.read(urls.join(self.dest, name))
        try:
            notes = json.loads(table)
            is_same = (notes["plan"], notes["size"]) == (shard.plan, present[shard.name]["size"])
            is_same &= self.options.skip_corrupt or not notes["skipped"]
        except (ValueError, KeyError):
            return None
        is_same = is_same and ("levels" not in notes or notes["levels"] == self._levels())
        return _summary(shard.name, table) if is_same else None


class _Destination:
    """What an earlier run has left in a folder, which stays until there is a shard to store."""

    def __init__(self, url: str, plan: str, overwrite: bool) -> None:
        self.url, self.plan, self.present = url, plan, urls.children(url)
        begun: dict[str, Any] = {}
        if UNFINISHED in self.present:
            with contextlib.suppress(ValueError, TypeError):
                begun = dict(json.loads(urls.read(urls.join(url, UNFINISHED))))
        self.is_stale = overwrite or bool(begun.get("stale"))
        taken = [it for it in self.present if it == layout.INDEX or PACKED_NAME.fullmatch(it)]
        is_unfinished = UNFINISHED in self.present and layout.INDEX not in self.present
        if taken and not (overwrite or is_unfinished or begun.get("plan") == plan):
            index = layout.read_index(url)
            if not index or index.plan != plan:
                raise ValueError(
                    f"{url} already holds a dataset of other files or options ({taken[0]}). Choose "
                    "another folder, or give --overwrite to replace it."
                )

    def _mark(self, is_stale: bool) -> None:
        notes = {"plan": self.plan, "stale": is_stale}
        urls.write(urls.join(self.url, UNFINISHED), json.dumps(notes).encode())

    def clear(self, shards: list[_Shard], pool: ThreadPoolExecutor) -> None:
        """So that no old table vouches for one of these, wherever this run is interrupted."""
        self._mark(self.is_stale)
        urls.remove(urls.join(self.url, layout.INDEX))
        replaced = {layout.table_url(shard.name) for shard in shards}
        tables = [it for it in self.present if PACKED_NAME.fullmatch(it) and it.endswith(".json")]
        tables = [it for it in tables if self.is_stale or it in replaced]
        list(pool.map(urls.remove, [urls.join(self.url, name) for name in tables]))
        if self.is_stale:
            self._mark(False)
            log("If this is interrupted, leave out --overwrite to go on.")

    def finish(self, index: layout.Index) -> None:
        current = {entry.name for entries in index.splits.values() for entry in entries}
        for name in self.present:
            if PACKED_NAME.fullmatch(name) and name.removesuffix(".json") not in current:
                urls.remove(urls.join(self.url, name))
        urls.remove_partial_files(self.url)
        layout.write_index(self.url, index)
        urls.remove(urls.join(self.url, UNFINISHED))


def _write_shards(
    packer: _Packer, shards: list[_Shard], destination: _Destination
) -> list[_Summary]:
    usable = {} if destination.is_stale else destination.present
    readers, writers = ThreadPoolExecutor(_THREADS), ThreadPoolExecutor(2)
    uploads: collections.deque[Future[_Summary]] = collections.deque()
    try:
        found = readers.map(lambda shard: packer.finished(shard, usable), shards)
        done = {summary[0].name: summary for summary in found if summary}
        if done:
            log(f"{len(done):,} of {len(shards):,} shards are there already.")
        missing = [shard for shard in shards if shard.name not in done]
        with progress_bar(sum(file.size for shard in missing for file in shard.files)) as advance:
            for shard in missing:
                built = packer.build(shard, readers, advance)
                if shard is missing[0]:
                    destination.clear(missing, readers)
                uploads.append(writers.submit(packer.store, shard, *built))
                while len(uploads) > 2 or (uploads and shard is missing[-1]):
                    summary = uploads.popleft().result()
                    done[summary[0].name] = summary
    finally:
        readers.shutdown(cancel_futures=True)
        writers.shutdown()
    return [done[shard.name] for shard in shards]


def pack(source: urls.Url, dest: urls.Url, options: Options) -> layout.Index:
    source, dest = urls.normalize(source), urls.normalize(dest)
    if source == dest:
        raise ValueError(f"{dest} is the source. Give another folder for the shards.")
    urls.children(dest)  # a missing bucket should not have to wait for a drive's listing
    files = planning.plan(source, dest, options)
    classes = planning.classes_of(files, options)
    numbers = {name: number for number, name in enumerate(classes or ())}
    shards = list(_shards(files, numbers, options))
    plan = key_of(classes, [(shard.name, shard.plan) for shard in shards])
    if options.levels:
        plan = key_of(plan, options.black_and_white())
    destination = _Destination(dest, plan, options.overwrite)
    scale = LazyLevels([f"{source}/{file.name}" for file in files], options)
    log(f"Packing {len(files):,} files ({decimal_size(sum(it.size for it in files))}) to {dest}")
    summaries = _write_shards(_Packer(source, dest, options, numbers, scale), shards, destination)

    splits: dict[str, list[layout.Entry]] = {}
    for entry, _ in summaries:
        splits.setdefault(entry.name.partition("-")[0], []).append(entry)
    skipped = [name for _, names in summaries for name in names]
    index = layout.Index(splits, classes, plan, skipped, scale.found)
    destination.finish(index)
    return index


def describe(index: layout.Index) -> str:
    lines = [
        f"{split}: {sum(it.samples for it in entries):,} samples in {len(entries):,} shard(s), "
        f"{decimal_size(sum(it.size for it in entries))}"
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
