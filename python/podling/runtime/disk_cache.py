"""Where compiled programs are kept between runs. The engine reads and writes the entries."""

import os
import warnings
from pathlib import Path

from podling import _engine
from podling_host.base.environment import flag, variable, whole_number

_DEFAULT_FOLDER = "~/.cache/podling/programs"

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
        return _apply(*_chosen)
    readonly = flag("XLA_PERSISTENT_CACHE_READ_ONLY")
    if path := variable("XLA_PERSISTENT_CACHE_PATH"):
        _apply(*_prepare("XLA_PERSISTENT_CACHE_PATH", path, readonly))
    elif _most_bytes():
        try:
            _apply(*_prepare("the disk cache", _DEFAULT_FOLDER, readonly))
        except (OSError, RuntimeError) as error:  # the latter if the user has no home
            warnings.warn(
                f"{error} Set XLA_PERSISTENT_CACHE_PATH to it, or PODLING_CACHE_MB=0 for no cache.",
                stacklevel=1,
            )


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


def _most_bytes() -> int:
    return whole_number("PODLING_CACHE_MB", 4000, least=0) * 10**6


def _apply(folder: Path, readonly: bool) -> None:
    if most_bytes := _most_bytes():
        _engine.set_disk_cache(os.fsencode(folder), readonly, most_bytes, _flags or "")
