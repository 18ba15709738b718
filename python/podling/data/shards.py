"""Reads single samples from a shard: in place if it is local, else from the cache."""

import contextlib
import dataclasses
import gzip
import json
import os
import zlib
from pathlib import Path
from typing import IO, Any

from podling.data import layout
from podling.data.cache import Cache, key_of
from podling_host.storage import urls

_PIECE = 1 << 20


def is_gzipped(url: str) -> bool:
    return url.lower().partition("?")[0].endswith((".gz", ".tgz"))


@dataclasses.dataclass(frozen=True)
class Shard:
    url: str
    size: int
    tar_size: int
    key: str  # in the cache; it changes when the content does
    samples: int | None  # until it is counted
    entry: layout.Entry | None = None  # if an index lists it

    @property
    def is_cached(self) -> bool:
        return not urls.is_local(self.url) or is_gzipped(self.url)

    def _corrupt(self, reason: str) -> ValueError:
        remedy = "Remove it and run the same `podling pack` again" if self.entry else "Replace it"
        return ValueError(f"the shard {self.url} is corrupt: {reason}. {remedy}.")

    def _fill(self, path: str) -> None:
        def unpack(fs: Any, source: str) -> str | None:
            try:
                with fs.open(source, "rb") as packed, open(path, "wb") as file:
                    stream = gzip.GzipFile(fileobj=packed)
                    while piece := stream.read(_PIECE):
                        if file.tell() + len(piece) > self.tar_size:  # only that much is reserved
                            return "it is longer than its gzip trailer says"
                        file.write(piece)
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                return str(error)
            return None

        if not is_gzipped(self.url):
            urls.download(self.url, path, self.size)
        elif fault := urls.attempt(self.url, "download", unpack):
            raise self._corrupt(fault)

    def prefetch(self, cache: Cache) -> None:
        if self.is_cached:
            cache.fetch(self.key, self.tar_size, self._fill, self.url, wait=False)

    def open(self, cache: Cache) -> contextlib.AbstractContextManager[IO[bytes]]:
        """As a plain tar file."""
        if self.is_cached:
            return cache.open(self.key, self.tar_size, self._fill, self.url)
        return open(self.url, "rb")

    def _stored_table(self, cache: Cache, entry: layout.Entry) -> bytes:
        url, key = layout.table_url(self.url), key_of(entry.table_sha256)
        for _ in range(2):  # the fault may be the download's, or the cache's
            table = cache.read_url(key, entry.table_size, url)
            if layout.sha256(table) == entry.table_sha256:
                return table
            cache.discard(key)
        raise self._corrupt(f"its table, {url}, does not match its checksum")

    def rows(self, cache: Cache) -> list[layout.Row]:
        if self.entry:
            rows = json.loads(self._stored_table(cache, self.entry))["samples"]
        else:
            rows = self._scanned(cache)
        if self.samples not in (None, len(rows)):
            raise self._corrupt(f"it has {len(rows):,} samples, not {self.samples:,}")
        return rows

    def _scanned(self, cache: Cache) -> list[layout.Row]:
        key = key_of(self.key, "table")
        with contextlib.suppress(ValueError):
            return json.loads(cache.peek(key) or b"")
        cache.discard(key)
        try:
            with self.open(cache) as file:
                rows = layout.scan(file, self.url)
        except ValueError:
            cache.discard(self.key)
            raise
        table = json.dumps(rows).encode()
        cache.fetch(key, len(table), lambda path: Path(path).write_bytes(table), self.url, False)
        return rows

    def read(self, cache: Cache, row: layout.Row) -> dict[str, bytes]:
        """The sample's members, by field."""
        start, size = row["start"], row["end"] - row["start"]
        for _ in range(2):
            with self.open(cache) as file:
                span = os.pread(file.fileno(), min(size, self.tar_size), start)
            if len(span) == size and ("crc32" not in row or zlib.crc32(span) == row["crc32"]):
                places = row["members"].items()
                return {field: span[at - start : at - start + n] for field, (at, n) in places}
            cache.discard(self.key)
        raise self._corrupt(f"the sample {row['key']} is cut off or does not match its checksum")
