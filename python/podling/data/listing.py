"""Lists the files of a user's folder, less what file managers leave in it."""

import os
from concurrent.futures import ThreadPoolExecutor

from podling.data.decoding import is_clutter
from podling_host.storage import urls

_THREADS = 16  # a mounted drive answers slowly, but many questions at once

# A folder's path within the root, and the real paths of those that hold it.
_Folder = tuple[str, frozenset[str]]


def _scan(root: str, folder: _Folder) -> tuple[dict[str, urls.Details], list[_Folder]]:
    prefix, above = folder
    files, folders = {}, []
    real = os.path.realpath(f"{root}/{prefix}")
    if real not in above:  # else a link has led back up
        for entry in list(os.scandir(f"{root}/{prefix}")):
            if is_clutter(entry.name):
                continue
            if entry.is_dir():
                folders.append((f"{prefix}{entry.name}/", above | {real}))
            elif entry.is_file():
                status = entry.stat()
                files[prefix + entry.name] = {"size": status.st_size, "mtime": status.st_mtime}
            elif not os.path.exists(entry.path):
                raise FileNotFoundError(f"{entry.path} is a link to nothing. Mend or remove it.")
    return files, folders


def _local_files(root: str) -> dict[str, urls.Details]:
    """Unlike fsspec, it follows links, as which Google Drive shows its shortcuts."""
    files: dict[str, urls.Details] = {}
    level: list[_Folder] = [("", frozenset())] if os.path.isdir(root) else []
    with ThreadPoolExecutor(_THREADS) as pool:
        while level:
            scanned = list(pool.map(lambda folder: _scan(root, folder), level))
            level = [folder for _, folders in scanned for folder in folders]
            for found, _ in scanned:
                files |= found
    return files


def list_files(root: str) -> dict[str, urls.Details]:
    """By their paths within `root`, sorted."""
    files = _local_files(root) if urls.is_local(root) else urls.files_below(root)
    if not files:
        raise FileNotFoundError(f"{root}: there is no such folder, or it holds no files.")
    return {name: files[name] for name in sorted(files) if not is_clutter(name)}
