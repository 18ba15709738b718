"""Small folders and shards for the tests of datasets."""

import io
import os
import tarfile
from pathlib import Path

from PIL import Image

from podling.data.pack.options import Options
from podling.data.pack.writer import pack


def picture(shade=0, size=(8, 6), kind="PNG", **options):
    file = io.BytesIO()
    Image.new("RGB", size, (shade % 256, shade // 256, 7)).save(file, kind, **options)
    return file.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(content)
    return Path(folder)


def tar_of(members, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def pack_numbers(folder, dest, count, per_shard, padding=0):
    """Sample i is the JSON number i, with the label i % 3."""
    files = {f"{i % 3}/{i}.json": b"%-*d" % (8 + padding, i) for i in range(count)}
    pack(write_files(folder, files), dest, Options(shard_size=per_shard * (1800 + padding)))
    return dest


def size_of(folder):
    """The bytes in a folder that others are changing. A renamed file counts once."""
    sizes = {}
    for entry in os.scandir(folder) if os.path.isdir(folder) else ():
        try:
            sizes[entry.inode()] = entry.stat().st_size
        except FileNotFoundError:
            continue
    return sum(sizes.values())
