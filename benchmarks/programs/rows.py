"""The sizes and layouts that the PyTorch and the JAX side share. It imports neither."""

import argparse
import math
from dataclasses import dataclass, replace

# Devices along the batch, and along the heads or the sequence.
MESHES = {"one": (1, 1), "fsdp": (8, 1), "tensor": (4, 2), "sequence": (4, 2), "replicas": (8, 1)}
CLASSES = 1000
PATCH = 16
EXPERTS = 8
EXPERTS_PER_TOKEN = 2
RESNET_STAGES = (3, 4, 6, 3)
XLMR_LABELS = 2
XLMR_PADDING_TOKEN = 1


@dataclass(frozen=True)
class Row:
    model: str
    layout: str
    layers: int  # of a ResNet, the most blocks in a stage
    length: int  # tokens in a sequence, or pixels along an image's side
    load: int  # tokens or images for each part of the batch axis
    width: int = 768
    inner: int = 3072
    heads: int = 12
    key_heads: int = 12
    words: int = 0
    is_padded: bool = False
    has_grouped_kernels: bool = False  # whether JAX's experts get its Hopper kernels
    has_seeded_dropout: bool = False  # whether JAX's attention must draw from the step's key
    # Podling's side runs under the plan that `fit --search` finds. JAX's is scanned and recomputed.
    is_searched: bool = False
    known_miss: str = ""  # why it misses on a GPU; such a miss is shown, and is no failure

    @property
    def mesh(self) -> tuple[int, int]:
        return MESHES[self.layout]

    @property
    def devices(self) -> int:
        return math.prod(self.mesh)

    @property
    def batch(self) -> int:
        """Sequences or images, over all devices."""
        return self.mesh[0] * (max(1, self.load // self.length) if self.words else self.load)

    @property
    def stages(self) -> list[int]:
        return [min(blocks, self.layers) for blocks in RESNET_STAGES]

    def resized(self, layers: int | None, length: int | None, tiny: bool) -> "Row":
        row = self
        if tiny:
            key_heads = 4 * row.key_heads // row.heads
            row = replace(row, layers=1, width=64, inner=128, heads=4, key_heads=key_heads)
            text, images = (
                replace(row, length=32, load=64, words=128),
                replace(row, length=96, load=2),
            )
            row = text if row.words else images
        length = length if length and row.words else row.length
        return replace(row, layers=layers or row.layers, length=length)


def _llama(layout: str, length: int) -> Row:
    small = Row("llama", layout, layers=2, length=length, load=4096, words=32000)
    return replace(small, width=2048, inner=8192, heads=16, key_heads=8)


_MIXTRAL = replace(_llama("one", 2048), model="mixtral", inner=4096)
_XLMR = Row("xlmr", "one", layers=12, length=512, load=16384, words=250002, is_padded=True)
ROWS = {
    "llama": _llama("one", 2048),
    "llama-long": _llama("one", 8192),
    "llama-fsdp": _llama("fsdp", 2048),
    "llama-tensor": _llama("tensor", 2048),
    "llama-sequence": _llama("sequence", 8192),
    "llama-padded": replace(_llama("one", 2048), is_padded=True),
    "llama-3-8b": Row(
        "llama", "fsdp", 32, 8192, 8192, 4096, 14336, 32, 8, 128256, is_searched=True
    ),
    "experts": replace(
        _MIXTRAL, has_grouped_kernels=True, known_miss="JAX has Hopper kernels for the experts"
    ),
    "experts-ragged-dot": _MIXTRAL,
    "vit-fsdp": Row("vit", "fsdp", layers=12, length=224, load=64),
    "xlmr": replace(_XLMR, known_miss="JAX takes cuDNN's dropout, which follows no seed"),
    "xlmr-seeded": replace(_XLMR, has_seeded_dropout=True),
    "resnet-replicas": Row(
        "resnet",
        "replicas",
        layers=6,
        length=224,
        load=128,
        known_miss="JAX computes the stem's ReLU and pooling again",
    ),
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected 1 or more, but got {text}")
    return int(text)


def add_size_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=positive, help="of a ResNet, the most blocks in a stage")
    parser.add_argument("--length", type=positive, help="tokens in a sequence; images keep theirs")
    parser.add_argument("--tiny", action="store_true", help="sizes that the CPU runs in a moment")


def size_options(args: argparse.Namespace) -> list[str]:
    """What `add_size_options` has parsed, to pass on to another process."""
    given = [f"--{name}={size}" for name in ("layers", "length") if (size := vars(args)[name])]
    return given + ["--tiny"] * args.tiny


def chosen(name: str, args: argparse.Namespace) -> Row:
    return ROWS[name].resized(args.layers, args.length, args.tiny)
