"""Files at a local path or any fsspec URL. Transient faults are retried, and errors name it."""

import contextlib
import errno
import os
import random
import re
import shutil
import sys
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

from podling_host.base import atomic
from podling_host.storage import gcs

T = TypeVar("T")
Url = str | os.PathLike[str]
Details = dict[str, Any]  # fsspec's: at least name, size and type

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
# gcsfs retries each request for half a minute itself, so the time is bounded as well.
RETRY_SECONDS = 120.0

_PROTOCOL = re.compile(r"((?:\w+::)*[a-zA-Z][\w+.-]*)://")
_GCS = ("gs", "gcs")
_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
_NO_NETWORK = (errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH)
_NETWORK_ERRORS = (
    ("aiohttp", "ClientConnectionError"),
    ("aiohttp", "ClientPayloadError"),
    ("asyncio", "TimeoutError"),
    ("gcsfs.retry", "ChecksumError"),
    ("google.auth.exceptions", "TransportError"),
    ("requests", "ConnectionError"),
)
_BLOCK = 16 << 20


def protocol(url: Url) -> str:
    named = _PROTOCOL.match(os.fspath(url))
    return named[1].lower() if named else "file"


def is_local(url: Url) -> bool:
    return protocol(url) in ("file", "local")


def normalize(url: Url) -> str:
    """A URL without its last slash, or an absolute path."""
    text = os.fspath(url)
    if mangled := re.match(r"(gs|gcs|s3|https?):/(?=[^/])", text):  # by pathlib
        text = f"{mangled[1]}://{text[mangled.end() :]}"
    if is_local(text):
        return os.path.abspath(os.path.expanduser(re.sub(r"^(file|local)://", "", text)))
    rest = text.partition("://")[2]
    return f"{protocol(text)}://{rest.rstrip('/')}"


def join(url: Url, *names: str) -> str:
    return "/".join([normalize(url).removesuffix("/"), *names])


def filesystem(url: Url) -> tuple[Any, str]:
    """The fsspec filesystem, and the path in it. It serves this process only: ask for it anew
    after a fork. Its own methods lack the retries and explanations of `attempt`."""
    import fsspec

    url = normalize(url)
    if is_local(url):
        return fsspec.filesystem("file"), url
    if protocol(url) in _GCS:
        gcs.bucket_of(url)
        return gcs.connect(url), url.partition("://")[2]
    if re.search(r"::g(c?)s://", url):
        raise OSError(f"{url}: gs:// cannot be chained. Give the gs:// URL itself.")
    try:
        return fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise OSError(f"{url}: fsspec cannot open this kind of URL: {error}") from None


def _causes(error: BaseException | None) -> list[BaseException]:
    return [error, *_causes(error.__cause__)] if error else []


def _is_transient(error: BaseException) -> bool:
    loaded = [(sys.modules.get(module), name) for module, name in _NETWORK_ERRORS]
    kinds = (ConnectionError, TimeoutError, *(getattr(m, name) for m, name in loaded if m))
    # fsspec's HTTP filesystem raises FileNotFoundError from whatever went wrong.
    return any(
        isinstance(cause, kinds)
        or getattr(cause, "errno", None) in _NO_NETWORK
        or (getattr(cause, "status", None) or getattr(cause, "code", None)) in _TRANSIENT_STATUSES
        for cause in _causes(error)
    )


def _explained(url: str, verb: str, error: Exception) -> Exception:
    if protocol(url) in _GCS and (refusal := gcs.refusal(url, error)):
        return refusal
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(f"cannot {verb} {url}: there is no such file or folder.")
    if isinstance(error, OSError) and error.errno:
        reason = error.strerror or os.strerror(error.errno)
        return OSError(error.errno, f"cannot {verb} {url}: {reason}")
    if isinstance(error, OSError) or is_local(url):
        return error if url in str(error) or is_local(url) else OSError(f"{url}: {error}")
    return OSError(f"cannot {verb} {url}: {type(error).__name__}: {error}")


def attempt(url: Url, verb: str, operation: Callable[[Any, str], T]) -> T:
    """`operation(filesystem, path)`, again after each timeout, 429, 5xx or cut transfer."""
    url = normalize(url)
    started, pauses = time.monotonic(), list(PAUSES)
    while True:
        try:
            try:
                return operation(*filesystem(url))
            except FileNotFoundError as missing:
                if protocol(url) in _GCS:
                    gcs.require_bucket(url)
                    if verb == "write" and "upload_id=" in str(missing):
                        raise ConnectionError("the upload's session has ended") from None
                raise
        except Exception as error:
            if not _is_transient(error):
                explained = _explained(url, verb, error)
                if explained is error:
                    raise
                raise explained from error
            waited = time.monotonic() - started
            if not pauses or waited > RETRY_SECONDS:
                last = _causes(error)[-1]
                raise OSError(
                    f"cannot {verb} {url}: gave up after retrying for {waited:.0f} s. The last "
                    f"error was {type(last).__name__}: {last}. Check the network and try again."
                ) from error
        # The global generator belongs to the training run, which a retry must not change.
        time.sleep(pauses.pop(0) * random.SystemRandom().uniform(0.75, 1.25))


def read(url: Url, start: int | None = None, end: int | None = None) -> bytes:
    return attempt(url, "read", lambda fs, path: fs.cat_file(path, start=start, end=end))


def download(url: Url, to: Url, size: int | None = None) -> None:
    """Into a local file. A copy of fewer than `size` bytes counts as cut."""

    def fetch(fs: Any, path: str) -> None:
        fs.get_file(path, os.fspath(to))
        if size is not None and (arrived := os.path.getsize(to)) < size:
            if fs.size(path) == arrived:
                raise OSError(f"{url} is corrupt: it has {arrived:,} bytes, not {size:,}.")
            raise ConnectionError(f"only {arrived:,} of {size:,} bytes arrived")

    attempt(url, "download", fetch)


def remove_partial_files(folder: Url) -> None:
    if is_local(folder):  # in a bucket, killed processes leave none
        atomic.remove_partial_files(normalize(folder))


def write_with(url: Url, fill: Callable[[IO[bytes]], object]) -> None:
    """Streams what `fill(file)` writes; a retry calls it again. On a local disk or in a bucket
    the file appears whole or not at all, and until then the old one stays."""

    def store(fs: Any, path: str) -> None:
        if is_local(normalize(url)):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with atomic.write(path) as file:
                fill(file)
            return
        if protocol(normalize(url)) not in _GCS:  # where this would create a missing bucket
            fs.makedirs(fs._parent(path), exist_ok=True)
        file = fs.open(path, "wb", block_size=_BLOCK)
        try:
            fill(file)
        except BaseException:
            # Closing it, as the garbage collector would, publishes the part that is written.
            with contextlib.suppress(Exception):
                file.discard()
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise
        file.close()

    attempt(url, "write", store)


def write(url: Url, data: bytes | memoryview) -> None:
    if protocol(normalize(url)) in _GCS and len(data) < _BLOCK:  # one request in place of two
        attempt(url, "write", lambda fs, path: fs.pipe_file(path, data, consistency="md5"))
    else:
        write_with(url, lambda file: file.write(data))


def upload(source: Url, url: Url) -> None:
    def fill(file: IO[bytes]) -> None:
        with open(source, "rb") as local:
            shutil.copyfileobj(local, file, _BLOCK)

    write_with(url, fill)


def details(url: Url) -> Details:
    return attempt(url, "find", lambda fs, path: fs.info(path))


def exists(url: Url) -> bool:
    """Unlike fsspec's, it raises when it cannot tell."""
    try:
        details(url)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def _below(url: Url, entries: Callable[[Any, str], list[Details]]) -> dict[str, Details]:
    def relative(fs: Any, path: str) -> dict[str, Details]:
        prefix = path.rstrip("/") + "/"
        inside = [entry for entry in entries(fs, path) if entry["name"].startswith(prefix)]
        named = {entry["name"][len(prefix) :].rstrip("/"): entry for entry in inside}
        return {name: named[name] for name in sorted(named) if name}

    try:
        return attempt(url, "list", relative)
    except FileNotFoundError:
        return {}


def children(url: Url) -> dict[str, Details]:
    """The files and folders in a folder, by name. A missing folder has none."""
    return _below(url, lambda fs, path: fs.ls(path, detail=True))


def files_below(url: Url) -> dict[str, Details]:
    """The files at any depth, by their paths within the folder."""

    def files(fs: Any, path: str) -> list[Details]:
        found = fs.find(path, detail=True).values()
        return [it for it in found if it["type"] != "directory" and not it["name"].endswith("/")]

    return _below(url, files)


def is_pattern(url: Url) -> bool:
    return bool(re.search(r"[*?[]", os.fspath(url))) and protocol(url) not in ("http", "https")


def glob(pattern: Url) -> dict[str, Details]:
    """The files and folders that match, by URL."""
    scheme = "" if is_local(normalize(pattern)) else f"{protocol(normalize(pattern))}://"
    found = attempt(pattern, "list", lambda fs, path: fs.glob(path, detail=True))
    return {scheme + path: found[path] for path in sorted(found)}


def remove(url: Url, recursive: bool = False) -> None:
    """Removes a file, or with `recursive` a folder. One that is already gone is no error."""

    def delete(fs: Any, path: str) -> None:
        if not recursive:
            fs.rm_file(path)
        elif protocol(normalize(url)) in _GCS:
            # gcsfs's own would read * and [ in the path as a pattern, and delete a bare bucket.
            for name in fs.find(path):
                with contextlib.suppress(FileNotFoundError):
                    fs.rm_file(name)
        else:
            fs.rm(path, recursive=True)

    with contextlib.suppress(FileNotFoundError):
        attempt(url, "remove", delete)
