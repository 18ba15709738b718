"""Finds the shards that a URL names, and how many samples each holds."""

import contextlib
import dataclasses
import hashlib
import itertools
import os
import re
import warnings
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor

from braceexpand import UnbalancedBracesError, braceexpand  # type: ignore[attr-defined]

from podling.data import layout
from podling.data.bit_depth import Levels
from podling.data.cache import Cache, key_of
from podling.data.decoding import is_clutter
from podling.data.shards import Shard, is_gzipped
from podling_host.base.sizes import decimal_size
from podling_host.storage import urls

Source = urls.Url | Sequence[urls.Url]

MOST_SHARDS = 1_000_000
UNFINISHED = "packing.json"  # lies in a folder while it is being packed

_SHARD_NAME = re.compile(r".*\.(tar|tar\.gz|tgz)(\?.*)?", re.IGNORECASE | re.DOTALL)
_VERSIONS = ("generation", "ETag", "etag", "md5Hash", "mtime", "LastModified", "created")
_WORTH_AN_INDEX = 10**9


@dataclasses.dataclass(frozen=True)
class Catalog:
    shards: list[Shard]
    classes: list[str] | None = None
    splits: tuple[str, ...] = ()
    levels: Levels | None = None
    is_held_out: bool = False  # for validation or a test


def version_of(url: str, details: urls.Details) -> str:
    return key_of(url, details["size"], *(str(details.get(name)) for name in _VERSIONS))


def _indexed(folder: str, entry: layout.Entry) -> Shard:
    url = urls.join(folder, entry.name)
    return Shard(url, entry.size, entry.tar_size, key_of(entry.sha256), entry.samples, entry)


def _unindexed(url: str, details: urls.Details) -> Shard:
    size = tar_size = details["size"]
    if size is None:
        raise ValueError(f"{url}: the server does not tell its size. Copy it to a bucket.")
    if is_gzipped(url):  # which ends with its unpacked size
        tar_size = int.from_bytes(urls.read(url, max(0, size - 4), size)[-4:], "little")
    return Shard(url, size, tar_size, version_of(url, details), None)


def _expand(pattern: str) -> list[str]:
    if pattern.startswith("pipe:"):
        raise ValueError(f"{pattern}: a dataset runs no commands. Give the shards' URL itself.")
    if urls.is_local(pattern) and os.path.exists(urls.normalize(pattern)):
        return [urls.normalize(pattern)]
    ranges = re.findall(r"\{(\d+)\.\.(\d+)", pattern)  # braceexpand would build a range whole
    try:
        too_many = any(abs(int(last) - int(first)) >= MOST_SHARDS for first, last in ranges)
        named = [] if too_many else list(itertools.islice(braceexpand(pattern), MOST_SHARDS + 1))
    except UnbalancedBracesError:
        raise ValueError(f"{pattern}: its braces do not pair, as in {{000..099}}.") from None
    if too_many or len(named) > MOST_SHARDS:
        raise ValueError(f"{pattern}: expected at most {MOST_SHARDS:,} shards.")
    return [urls.normalize(url) for url in named]


def _splits_named(path: str) -> frozenset[str]:
    words = re.findall(r"[a-z]+", path.lower())
    return frozenset(layout.SPLITS[word] for word in words if word in layout.SPLITS)


def _is_held_out(url: str) -> bool:
    *_, folder, name = f"/{url}".lower().split("/")
    splits = _splits_named(name) or {layout.SPLITS.get(folder, "train")}
    return "train" not in splits


def _refuse_several_splits(source: str, named: Collection[str]) -> None:
    """A score on samples that were trained on would look like any other."""
    parts = [url.split("/") for url in named]
    above = next((i for i, it in enumerate(zip(*parts, strict=False)) if len(set(it)) > 1), 0)
    examples = {_splits_named("/".join(it[above:])): "/".join(it) for it in sorted(parts)}
    if len(found := sorted(url for splits, url in examples.items() if splits)) > 1:
        raise ValueError(
            f"{source} has shards of several splits, such as {found[0]} and {found[1]}. Name "
            "those of one, as in FOLDER/*train*.tar, or the folder of a pack that has its index."
        )


def _glob(pattern: str) -> dict[str, urls.Details]:
    matches = urls.glob(pattern).items()
    shards = {url: it for url, it in matches if _is_shard(url.rpartition("/")[2], it)}
    if not shards:
        raise FileNotFoundError(f"no .tar shard matches {pattern}.")
    _refuse_several_splits(pattern, shards)
    return shards


def _is_shard(name: str, details: urls.Details) -> bool:
    return (
        bool(_SHARD_NAME.fullmatch(name))
        and details["type"] != "directory"
        and not is_clutter(name)
    )


def _in_folder(folder: str) -> dict[str, urls.Details]:
    listing = urls.children(folder)
    if UNFINISHED in listing:
        raise ValueError(f"{folder} is only partly packed. Run the same `podling pack` again.")
    found = {urls.join(folder, name): it for name, it in listing.items() if _is_shard(name, it)}
    if not listing:
        raise FileNotFoundError(f"{folder}: there is no such folder, or it is empty.")
    if not found:
        raise ValueError(
            f"{folder} holds no shards. Make them with `podling pack {folder} DEST`, or read "
            "its images as they are with podling.data.RemoteFolder."
        )
    has_tables = any(layout.PACKED_NAME.fullmatch(it) and it.endswith(".json") for it in listing)
    if has_tables and layout.INDEX not in listing:
        raise ValueError(
            f"{folder} is a pack that has lost its {layout.INDEX}, and maybe shards too. Copy it "
            "again, or run the same `podling pack` with --overwrite."
        )
    _refuse_several_splits(folder, found)
    return found


def _files(source: Source) -> list[tuple[str, urls.Details]]:
    patterns = [source] if isinstance(source, str | os.PathLike) else source
    named = [url for pattern in patterns for url in _expand(os.fspath(pattern))]
    listings: dict[str, dict[str, urls.Details]] = {}
    found: list[tuple[str, urls.Details | None]] = []
    for url in named:
        folder, _, name = url.rpartition("/")
        if urls.is_pattern(url) and not os.path.exists(url):
            found += _glob(url).items()
        elif not _SHARD_NAME.fullmatch(name):
            found += _in_folder(url).items()
        elif urls.protocol(url) in ("http", "https") or urls.is_local(url) or len(named) == 1:
            found.append((url, None))
        else:
            if folder not in listings:
                listings[folder] = urls.children(folder)
            found.append((url, listings[folder].get(name)))

    def described(url: str, details: urls.Details | None) -> tuple[str, urls.Details]:
        if urls.is_local(url):  # a listing describes a link, not its target
            return url, urls.details(os.path.realpath(url))
        return url, details or urls.details(url)

    if not found:
        raise ValueError("expected the URL of some shards, but got an empty list.")
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(described, *zip(*found, strict=True)))


def _counted(shards: list[Shard], cache: Cache) -> list[Shard]:
    known = cache.counts()
    unknown = [shard for shard in shards if shard.samples is None and shard.key not in known]
    if (size := sum(shard.size for shard in unknown if shard.is_cached)) > _WORTH_AN_INDEX:
        warnings.warn(
            f"these shards have no index, so each host first downloads all {decimal_size(size)} "
            "to count their samples. Call podling.data.write_index(url) once to spare them that.",
            stacklevel=4,
        )
    # The ranks of a host begin at different places, and take each other's counts.
    first = int.from_bytes(os.urandom(4), "big") % max(1, len(unknown))
    for shard in unknown[first:] + unknown[:first]:
        known |= cache.counts()
        if shard.key not in known:
            known[shard.key] = len(shard.rows(cache))
            cache.note_count(shard.key, known[shard.key])
    return [it if it.entry else dataclasses.replace(it, samples=known[it.key]) for it in shards]


def find(source: Source, split: str | None, cache: Cache) -> Catalog:
    if isinstance(source, str | os.PathLike) and len(named := _expand(os.fspath(source))) == 1:
        folder = named[0].removesuffix(f"/{layout.INDEX}")
        if not _SHARD_NAME.fullmatch(folder) and (index := layout.read_index(folder)):
            name = split or ("train" if "train" in index.splits else next(iter(index.splits), ""))
            if name not in index.splits:
                raise ValueError(
                    f"{folder} has no split {name!r}, only {', '.join(index.splits)}. "
                    "`podling pack --test-fraction 0.1` makes one named test."
                )
            shards = [_indexed(folder, entry) for entry in index.splits[name]]
            is_held_out = "train" not in _splits_named(name)
            return Catalog(shards, index.classes, tuple(index.splits), index.levels, is_held_out)
    files = _files(source)
    if split:
        raise ValueError(f"{source} has no index, so no split {split!r}. Name that split's shards.")
    folders = {url.rpartition("/")[0] for url, _ in files}
    index = layout.Index({})
    with contextlib.suppress(OSError, ValueError):  # only the shards were asked for
        if len(folders) == 1:
            index = layout.read_index(min(folders)) or index
    listed = {(it.name, it.size): it for it in itertools.chain(*index.splits.values())}
    shards = []
    for url, details in files:
        folder, _, name = url.rpartition("/")
        entry = listed.get((name, details["size"]))
        shards.append(_indexed(folder, entry) if entry else _unindexed(url, details))
    is_held_out = all(_is_held_out(shard.url) for shard in shards)
    return Catalog(_counted(shards, cache), index.classes, (), index.levels, is_held_out)


def write_index(url: Source, split: str = "train") -> None:
    """Reads WebDataset shards once, and stores their counts and checksums in their folder, which
    then opens as one that `podling pack` made. The shards themselves are not changed."""
    cache, files, entries = Cache(), _files(url), []
    folder, *others = {shard_url.rpartition("/")[0] for shard_url, _ in files}
    if others:
        raise ValueError(f"write_index: expected shards in one folder, not also in {others[0]}.")
    index = layout.read_index(folder)
    if index is None and urls.exists(urls.join(folder, layout.INDEX)):
        raise FileExistsError(f"write_index: {folder} has another tool's {layout.INDEX}. Move it.")
    for shard in itertools.starmap(_unindexed, files):
        digest = hashlib.sha256()
        with shard.open(cache) as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
            table, count = layout.table_of(file, shard.url)
        urls.write(layout.table_url(shard.url), table)
        sizes = (shard.url.rpartition("/")[2], shard.size, shard.tar_size, count)
        digests = (digest.hexdigest(), len(table), layout.sha256(table))
        entries.append(layout.Entry(*sizes, *digests))
    index = index or layout.Index({})
    layout.write_index(folder, dataclasses.replace(index, splits={**index.splits, split: entries}))
