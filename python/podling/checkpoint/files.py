"""The stored format: data files of torch.save records, and the index that makes them visible."""

import collections
import copyreg
import functools
import io
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO, Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import CURRENT_DCP_VERSION, _StorageInfo
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadItemType, ReadItem

from podling.checkpoint import structure, torch_save
from podling.job import unpickling
from podling.runtime import ranks
from podling_host.storage import urls

VERSION = 2
INDEX = ".metadata"
PARTS_OF_AN_INDEX = (
    *(Metadata, MetadataIndex, TensorProperties, _StorageInfo, dcp._MEM_FORMAT_ENCODING),
    *(dcp.StorageMeta, dcp.BytesStorageMetadata, dcp.TensorStorageMetadata),
    dcp.ChunkStorageMetadata,
)

Content = torch.Tensor | io.BytesIO

_SEAL = b"\npodling crc32 "  # with the checksum it follows the pickle, where PyTorch stops reading
_FILE_BYTES = 256 << 20  # the most that a retry uploads again, unless one shard is larger
_REQUEST_BYTES = 64 << 20
_GAP_BYTES = 256 << 10  # cheaper to read than to skip with another request


@dataclass(frozen=True)
class Record:
    file: str
    offset: int
    length: int
    checksum: int


class _Summing:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.length = self.checksum = 0

    def write(self, data: memoryview) -> None:
        self._file.write(data)
        self.length += len(data)
        self.checksum = zlib.crc32(data, self.checksum)


def _write_file(
    folder: str, name: str, contents: dict[MetadataIndex, Content]
) -> dict[MetadataIndex, Record]:
    records = {}

    def fill(file: IO[bytes]) -> None:
        offset = 0
        for index, content in contents.items():
            stream: Any = _Summing(file)
            if isinstance(content, io.BytesIO):
                stream.write(content.getbuffer())
            else:
                torch_save.write(content, stream)
            records[index] = Record(name, offset, stream.length, stream.checksum)
            offset += stream.length

    urls.write_with(urls.join(folder, name), fill)
    return records


def write_data(
    folder: str, stem: str, contents: dict[MetadataIndex, Content], threads: int
) -> dict[MetadataIndex, Record]:
    sizes = {index: getattr(content, "nbytes", 0) for index, content in contents.items()}
    each = min(_FILE_BYTES, sum(sizes.values()) // threads + 1)
    files: dict[str, dict[MetadataIndex, Content]] = collections.defaultdict(dict)
    position = 0
    for index, content in contents.items():
        files[f"{stem}_{position // each}.distcp"][index] = content
        position += sizes[index]
    with ThreadPoolExecutor(threads, "podling-checkpoint-files") as pool:
        written = pool.map(lambda name: _write_file(folder, name, files[name]), files)
        return {index: record for records in written for index, record in records.items()}


class _IndexPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # Later releases of PyTorch add a sixth field, which earlier ones refuse.
        if type(value) is not TensorProperties:
            return NotImplemented
        return copyreg.__newobj__, (TensorProperties,), value.__getstate__()[:5]  # type: ignore[attr-defined]


def write_index(
    folder: str, metadata: Metadata, records: dict[MetadataIndex, Record], trees: dict[int, Any]
) -> None:
    metadata.version = CURRENT_DCP_VERSION
    metadata.storage_data = {
        index: _StorageInfo(it.file, it.offset, it.length) for index, it in records.items()
    }
    # An attribute of built-in types, which PyTorch reads and ignores.
    vars(metadata)["podling"] = {
        "version": VERSION,
        "checksums": {(it.file, it.offset): it.checksum for it in records.values()},
        "trees": trees,
        "spmd": ranks.is_spmd(),
    }
    file = io.BytesIO()
    _IndexPickler(file, protocol=4).dump(metadata)
    urls.write(urls.join(folder, INDEX), file.getvalue() + _seal(file.getvalue()))


def _seal(data: bytes) -> bytes:
    return b"%s%08x" % (_SEAL, zlib.crc32(data))


def _corrupt(url: str, why: str) -> OSError:
    return OSError(f"{url} is corrupt: {why}. Restore an earlier step.")


def _read_index(url: str) -> tuple[bytes, bool]:
    """The pickle, and whether a checksum vouches for it."""
    for _ in range(2):  # the damage may have happened on the way
        data = urls.read(url)
        pickled, seal = data[: -len(_seal(b""))], data[-len(_seal(b"")) :]
        if not seal.startswith(_SEAL):
            return data, False
        if seal == _seal(pickled):
            return pickled, True
    raise _corrupt(url, "its bytes are not those that were saved")


class Checkpoint:
    """One that Podling has written, or plain PyTorch, whose has no checksums."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        url = urls.join(folder, INDEX)
        data, is_sealed = _read_index(url)
        try:
            self.metadata: Metadata = unpickling.load_records(data, PARTS_OF_AN_INDEX)
            self.files = {it.relative_path for it in self.metadata.storage_data.values()}
            self._own = vars(self.metadata).get("podling", {"version": 1})
            version = self._own["version"]
        except Exception as error:
            raise _corrupt(url, f"it is no index of a checkpoint ({error!r})") from error
        if version not in (1, VERSION):
            raise ValueError(
                f"{folder} has version {version} of the checkpoint format, but this Podling reads "
                f"versions up to {VERSION}. Upgrade Podling."
            )
        if version > 1 and not is_sealed:
            raise _corrupt(url, "its checksum is missing")
        self._checksums = self._own.get("checksums", {})
        self.is_spmd = self._own.get("spmd", False)

    @functools.cached_property
    def trees(self) -> dict[int, Any]:
        """What each rank saved."""
        if "trees" in self._own:
            return self._own["trees"]
        paths = self.metadata.planner_data or {}  # in the state dict's order
        paths = {it: paths.get(it, (it,)) for it in {**paths, **self.metadata.state_dict_metadata}}
        return {0: structure.from_paths(paths, self._own.get("numbered"))}

    def _requests(self, indices: Sequence[MetadataIndex]) -> Iterator[list[MetadataIndex]]:
        """Neighbours are read together, because each request to a bucket takes a while."""
        where = self.metadata.storage_data
        run: list[MetadataIndex] = []
        for index in sorted(indices, key=lambda it: (where[it].relative_path, where[it].offset)):
            if run:
                first, last, new = where[run[0]], where[run[-1]], where[index]
                is_near = new.offset - last.offset - last.length <= _GAP_BYTES
                fits = new.offset + new.length - first.offset <= _REQUEST_BYTES
                if not (new.relative_path == last.relative_path and is_near and fits):
                    yield run
                    run = []
            run.append(index)
        if run:
            yield run

    def _fetch(self, run: list[MetadataIndex]) -> dict[MetadataIndex, memoryview]:
        where = self.metadata.storage_data
        first, last = where[run[0]], where[run[-1]]
        url = urls.join(self.folder, first.relative_path)

        def is_sound(info: _StorageInfo, data: memoryview) -> bool:
            checksum = self._checksums.get((info.relative_path, info.offset))
            return len(data) == info.length and checksum in (None, zlib.crc32(data))

        for _ in range(2):  # the damage may have happened on the way
            data = memoryview(urls.read(url, first.offset, last.offset + last.length))
            parts = {it: data[where[it].offset - first.offset :][: where[it].length] for it in run}
            if not (bad := [it for it in run if not is_sound(where[it], parts[it])]):
                return parts
        raise _corrupt(url, f"the bytes of {bad[0].fqn} are not those that were saved")

    def read(
        self, reads: list[ReadItem], deliver: Callable[[ReadItem, Any], None], threads: int
    ) -> None:
        """Calls `deliver`, on other threads, with each read and the record that it is from: a
        tensor, or the bytes of any other value."""
        wanted = collections.defaultdict(list)
        for read in reads:
            wanted[read.storage_index].append(read)

        def load(run: list[MetadataIndex]) -> None:
            for index, data in self._fetch(run).items():
                content: Any = data
                if wanted[index][0].type == LoadItemType.TENSOR:
                    content = torch.load(io.BytesIO(data), "cpu", weights_only=True)
                for read in wanted[index]:
                    deliver(read, content)

        with ThreadPoolExecutor(threads, "podling-checkpoint-files") as pool:
            list(pool.map(load, self._requests(list(wanted))))
