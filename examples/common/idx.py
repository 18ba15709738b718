"""Reads IDX, the format of MNIST. torchvision wants its own folders, and names no faulty file."""

import gzip
import math
import struct
import zlib

import numpy as np
import torch

from torch_xla.utils import gcsfs

GZIP_MAGIC = b"\x1f\x8b"
UNSIGNED_BYTES_MAGIC = b"\x00\x00\x08"


def read_idx(path: str) -> torch.Tensor:
    """The uint8 array in a file. Gzip is told from the content, as browsers unpack downloads."""
    raw = gcsfs.read(path)
    if raw.startswith(GZIP_MAGIC):
        try:
            raw = gzip.decompress(raw)
        except (EOFError, gzip.BadGzipFile, zlib.error):
            raise ValueError(f"{path}: the gzip data is truncated or corrupt") from None
    if len(raw) < 4 or not raw.startswith(UNSIGNED_BYTES_MAGIC):
        raise ValueError(f"{path}: not an IDX file of unsigned bytes")
    rank = raw[3]
    start = 4 + 4 * rank
    if len(raw) < start:
        raise ValueError(f"{path}: the file is truncated within its header")
    shape = struct.unpack_from(f">{rank}I", raw, 4)
    if len(raw) - start != math.prod(shape):
        problem = "truncated" if len(raw) - start < math.prod(shape) else "too long"
        raise ValueError(
            f"{path}: the file is {problem}: shape {list(shape)} needs {math.prod(shape):,} bytes, "
            f"but it has {len(raw) - start:,}"
        )
    return torch.tensor(np.frombuffer(raw[start:], np.uint8).reshape(shape))
