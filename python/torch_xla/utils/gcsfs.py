"""Files in Google Cloud Storage. Each function also takes a local path."""

import builtins
import glob

from podling_host.storage import urls
from torch_xla._internal import files
from torch_xla._internal.files import GcsBlob, stat, write
from torch_xla._internal.files import blobs as list
from torch_xla._internal.files import open_file as generic_open
from torch_xla._internal.files import open_file as open

CLOUD_STORAGE_PREFIX = "gs://"


def is_gcs_path(path: str) -> bool:
    return urls.protocol(path) == "gs"


def read(path: str) -> bytes:
    return urls.read(path)


def remove(path: str) -> None:
    files.remove(path)


def rmtree(path: str) -> None:
    files.remove(path, recursive=True)


def generic_write(output_string: str | bytes, path: str, makedirs: bool = False) -> None:
    """Missing folders are always made."""
    write(path, output_string)


def generic_glob(path: str) -> builtins.list[str]:
    return sorted(glob.glob(path) if urls.is_local(path) else urls.glob(path))


generic_read = read

__all__ = [
    "CLOUD_STORAGE_PREFIX",
    "GcsBlob",
    "generic_glob",
    "generic_open",
    "generic_read",
    "generic_write",
    "is_gcs_path",
    "list",
    "open",
    "read",
    "remove",
    "rmtree",
    "stat",
    "write",
]
