"""The stored format: an index, tar shards, and beside each a table of where its samples lie."""

import dataclasses
import hashlib
import json
import re
import tarfile
import zlib
from collections.abc import Sequence
from typing import IO, Any

from podling.data.bit_depth import Levels, checked_levels
from podling.data.decoding import is_clutter
from podling_host.storage import urls

FORMAT = "podling-pack"
VERSION = 1
INDEX = "index.json"
LABEL = "cls"
PACKED_NAME = re.compile(r"(train|val|test)-\d{6}\.tar(\.json)?")  # of a shard or its table
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test",
          "val": "val", "valid": "val", "validation": "val"}  # fmt: skip

# key, members as {field: [offset, size]}, start, end, and in a stored table crc32
Row = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Entry:
    """A shard, as the index lists it."""

    name: str
    size: int
    tar_size: int  # more than `size` if it is gzipped
    samples: int
    sha256: str
    table_size: int
    table_sha256: str


@dataclasses.dataclass(frozen=True)
class Index:
    splits: dict[str, list[Entry]]
    classes: list[str] | None = None
    plan: str | None = None  # a digest of the files and options that were packed
    skipped: Sequence[str] = ()
    levels: Levels | None = None  # for images of more than 8 bits


def table_url(shard_url: str) -> str:
    return f"{shard_url}.json"


def sha256(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()


def write_index(folder: str, index: Index) -> None:
    document = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(index)}
    urls.write(urls.join(folder, INDEX), json.dumps(document, indent=1).encode())


def _entry(fields: dict[str, Any]) -> Entry:
    entry = Entry(*(fields[field.name] for field in dataclasses.fields(Entry)))
    for field in dataclasses.fields(Entry):
        value = getattr(entry, field.name)
        if type(value) is not field.type or (isinstance(value, int) and value < 0):
            raise ValueError(f"a shard's {field.name} is {value!r}")
    if "/" in entry.name or "::" in entry.name:
        raise ValueError(f"the shard {entry.name!r} lies outside its folder")
    return entry


def read_index(folder: str) -> Index | None:
    """None if there is none, or only another tool's."""
    url = urls.join(folder, INDEX)
    try:
        document = json.loads(urls.read(url))
        if not isinstance(document, dict) or document.get("format") != FORMAT:
            return None
        if (version := document["version"]) == VERSION:
            splits = {name: list(map(_entry, it)) for name, it in document["splits"].items()}
            levels = document.get("levels") and checked_levels("levels", document["levels"])
            return Index(splits, document["classes"], document["plan"], document["skipped"], levels)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{url} is corrupt ({error!r}). Remove it and pack again.") from None
    raise ValueError(
        f"{url} has format version {version}, but this Podling reads {VERSION}. Upgrade Podling."
    )


def _add(rows: list[Row], member: tarfile.TarInfo) -> None:
    folder, slash, name = member.name.rpartition("/")
    stem, _, field = name.partition(".")
    is_note = member.name.startswith("__") and member.name.split("/")[0].endswith("__")
    if member.isdir() or not field or is_note or is_clutter(member.name):
        return
    if not member.isreg() or member.issparse():
        raise tarfile.ReadError(f"{member.name} is a link or a special file, not a plain one")
    key, field = folder + slash + stem, field.lower()
    if not rows or rows[-1]["key"] != key or field in rows[-1]["members"]:
        rows.append({"key": key, "members": {}, "start": rows[-1]["end"] if rows else 0})
    rows[-1]["members"][field] = [member.offset_data, member.size]
    rows[-1]["end"] = member.offset_data + member.size


def scan(file: IO[bytes], url: str) -> list[Row]:
    """A sample is a run of members whose names agree up to their first dot. Nothing is unpacked."""
    rows: list[Row] = []
    file.seek(0)
    try:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as archive:
            for member in archive:
                _add(rows, member)
            end = archive.offset
        # tarfile takes a broken or missing header for the end of the archive.
        file.seek(end)
        trailer = file.read(1 << 20)
        if not trailer or trailer.strip(b"\0"):
            raise tarfile.ReadError(f"it is cut off or damaged at byte {end:,}")
    except tarfile.TarError as error:
        raise ValueError(f"{url} is not a readable shard: {error}. Replace it.") from None
    if rows:
        rows[-1]["end"] = end + len(trailer)  # so that the checksums cover all of it
    return rows


def table_of(file: IO[bytes], url: str, **notes: Any) -> tuple[bytes, int]:
    """The table to store beside a shard, and its number of samples."""
    rows = scan(file, url)
    for row in rows:
        file.seek(row["start"])
        row["crc32"] = zlib.crc32(file.read(row["end"] - row["start"]))
    return json.dumps({**notes, "samples": rows}, separators=(",", ":")).encode(), len(rows)
