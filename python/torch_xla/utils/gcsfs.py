"""Files in Google Cloud Storage. Each function also takes a local path."""

import builtins
import copy
import glob
import io
import os
import re
from datetime import datetime
from typing import IO, Any, NamedTuple

from podling_host.storage import urls

CLOUD_STORAGE_PREFIX = "gs://"


class GcsBlob(NamedTuple):
    path: str
    size: int
    mtime: float
    isdir: bool


class _Upload(io.BytesIO):
    """Objects cannot be changed in place, so this is stored whole at each flush and at close."""

    def __init__(self, url: str, content: bytes, is_stored: bool) -> None:
        super().__init__(content)
        self._url, self._is_stored = url, is_stored
        self._error: OSError | None = None  # of the latest upload

    def write(self, data: Any) -> int:
        self._is_stored = False
        return super().write(data)

    def writelines(self, lines: Any) -> None:
        self._is_stored = False
        super().writelines(lines)

    def truncate(self, size: int | None = None) -> int:
        self._is_stored = False
        return super().truncate(size)

    def flush(self) -> None:
        if not self._is_stored:
            self._is_stored = True  # if this raises, the garbage collector must not try again
            try:
                urls.write(self._url, self.getvalue())
            except OSError as error:
                self._error = copy.copy(error)  # without the traceback, which holds this file
                raise
            self._error = None
        elif self._error:
            raise copy.copy(self._error)

    def close(self) -> None:
        try:
            if not self.closed:
                self.flush()
        finally:
            super().close()


def open(path: urls.Url, mode: str = "r", encoding: str | None = None) -> IO[Any]:
    url = urls.normalize(path)
    if urls.is_local(url):
        return builtins.open(url, mode, encoding=encoding)
    if not re.fullmatch(r"[rwa](\+?[bt]?|[bt]\+)", mode):
        raise ValueError(f"open: expected a mode such as r, wb or a for {url}, but got {mode!r}.")
    file: IO[bytes]
    if mode[0] == "r" and "+" not in mode:
        file = io.BufferedReader(io.BytesIO(urls.read(url)))  # which refuses writes
    elif mode[0] == "r" or (mode[0] == "a" and urls.exists(url)):
        file = _Upload(url, urls.read(url), True)
        file.seek(0, os.SEEK_END if mode[0] == "a" else os.SEEK_SET)
    else:
        file = _Upload(url, b"", False)
    return file if "b" in mode else io.TextIOWrapper(file, encoding)


def _blob(url: str, details: urls.Details) -> GcsBlob:
    changed = details.get("mtime") or 0.0
    seconds = changed.timestamp() if isinstance(changed, datetime) else changed
    return GcsBlob(url, details["size"], seconds, details["type"] == "directory")


def stat(path: urls.Url) -> GcsBlob:
    return _blob(urls.normalize(path), urls.details(path))


def list(path: urls.Url) -> builtins.list[GcsBlob]:
    """What a pattern matches, or what a folder holds."""
    inside = {} if urls.is_pattern(path) else urls.children(path)
    found = {urls.join(path, name): it for name, it in inside.items()} or urls.glob(path)
    return [_blob(url, details) for url, details in found.items()]


def write(path: urls.Url, content: str | bytes | IO[Any]) -> None:
    data = content.read() if hasattr(content, "read") else content
    urls.write(path, data.encode() if isinstance(data, str) else data)


def read(path: urls.Url) -> bytes:
    return urls.read(path)


def remove(path: urls.Url) -> None:
    urls.details(path)  # raises if it is missing
    urls.remove(path, recursive=False)


def rmtree(path: urls.Url) -> None:
    urls.details(path)
    urls.remove(path, recursive=True)


def is_gcs_path(path: str) -> bool:
    return urls.protocol(path) == "gs"


def generic_write(output_string: str | bytes, path: str, makedirs: bool = False) -> None:
    """Missing folders are always made."""
    write(path, output_string)


def generic_glob(path: str) -> builtins.list[str]:
    return sorted(glob.glob(path) if urls.is_local(path) else urls.glob(path))


generic_open, generic_read = open, read
