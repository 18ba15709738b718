"""Where compiled programs are kept between runs. The engine reads and writes the entries."""

import os
from pathlib import Path

from podling import _engine
from podling._environment import flag, variable, whole_number

_chosen: tuple[Path, bool] | None = None
# As they were when the runtime started, since XLA reads them once.
_flags: str | None = None


def initialize_cache(path: str | os.PathLike[str], readonly: bool = False) -> None:
    """Keep compiled programs in the folder `path`, and use those that earlier runs left there."""
    global _chosen
    _chosen = _prepare("initialize_cache", path, readonly)
    if _flags is not None:
        _apply(*_chosen)


def start() -> None:
    """To be called as the runtime starts."""
    global _flags
    _flags = repr([variable("XLA_FLAGS"), variable("LIBTPU_INIT_ARGS")])
    if _chosen:
        _apply(*_chosen)
    elif path := variable("XLA_PERSISTENT_CACHE_PATH"):
        readonly = flag("XLA_PERSISTENT_CACHE_READ_ONLY")
        _apply(*_prepare("XLA_PERSISTENT_CACHE_PATH", path, readonly))


def _prepare(op: str, path: str | os.PathLike[str], readonly: bool) -> tuple[Path, bool]:
    name = os.fspath(path)
    if not name or "://" in name:
        raise ValueError(
            f"{op}: expected the path of a local folder, but got {name!r}. "
            "To share a cache through a bucket, mount the bucket or copy the folder."
        )
    folder = Path(name).expanduser().absolute()
    # The ranks of a job may start before the one that writes has made the folder.
    if not readonly or folder.exists():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise type(error)(
                f"{op}: cannot use {name!r} as a folder: {error.strerror}. Choose another path."
            ) from None
    return folder, readonly


def _apply(folder: Path, readonly: bool) -> None:
    most_bytes = whole_number("PODLING_CACHE_MB", 10_000, least=1) * 10**6
    _engine.set_disk_cache(os.fsencode(folder), readonly, most_bytes, _flags or "")
