"""A program's arguments, results and products, read from the text that the engine writes."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

_TYPE = r"tensor<(?P<shape>(?:\d+x)*)(?P<dtype>complex<\w+>|\w+)>"
_DIMS = r"(?: \{sdy\.sharding = #sdy\.sharding<(?P<mesh>@\w+), \[(?P<dims>[^\]]*)\]>)?"
_ALIAS = r"(?:(?: \{|, )tf\.aliasing_output = (?P<alias>\d+))?"
_ARRAY = re.compile(_TYPE + _DIMS + _ALIAS)
_PRODUCT = re.compile(r"lhs_contracting_dimensions = \[([\d, ]*)\].* : \((tensor<.*)")
_CONVOLUTION = re.compile(
    r"#stablehlo\.conv<\[[^\]]*\]x\[([^\]]*)\].*lhs_dilation = array<i64: ([\d, ]*)>"
    r".* : \((tensor<.*)"
)


def element_bytes(dtype: str) -> int:
    """Of a dtype as StableHLO spells it."""
    bits = int(re.findall(r"\d+", dtype)[0])
    return max(bits // 8, 1) * (2 if dtype.startswith("complex") else 1)


@dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]
    shard_shape: tuple[int, ...]  # the part on one device

    @property
    def shard_bytes(self) -> int:
        return math.prod(self.shard_shape) * element_bytes(self.dtype)

    def split(self, tiles: Sequence[int]) -> "Array":
        parts = zip(self.shape, tiles or [1] * len(self.shape), strict=True)
        return replace(self, shard_shape=tuple(-(-size // count) for size, count in parts))


def _array(match: re.Match[str], meshes: dict[str, dict[str, int]]) -> Array:
    shape = tuple(map(int, match["shape"].split("x")[:-1]))
    tiles = [
        math.prod(meshes[match["mesh"]][axis] for axis in re.findall(r'"(\w+)"', axes))
        for axes in re.findall(r"\{[^}]*\}", match["dims"] or "")
    ]
    return Array(match["dtype"], shape, shape).split(tiles)


def parse_type(text: str) -> Array:
    return _array(next(_ARRAY.finditer(text)), {})


def product_flops(module: str) -> int:
    """Of the products and convolutions as recorded, before the work is split over devices."""
    total = 0
    for dims, types in _PRODUCT.findall(module):
        left, *_, result = (_array(it, {}).shape for it in _ARRAY.finditer(types))
        summed = math.prod(left[int(dim)] for dim in re.findall(r"\d+", dims))
        total += 2 * summed * math.prod(result)
    for layout, dilations, types in _CONVOLUTION.findall(module):
        _, kernel, result = (_array(it, {}).shape for it in list(_ARRAY.finditer(types))[:3])
        names = layout.replace(" ", "").split(",")
        summed = math.prod(size for size, name in zip(kernel, names, strict=True) if name != "o")
        # A dilated input is mostly zeros, which cost nothing.
        total += 2 * summed * math.prod(result) // math.prod(map(int, dilations.split(",")))
    return total


@dataclass(frozen=True)
class Signature:
    arguments: list[Array]
    results: list[Array]
    aliased: list[int]  # the arguments whose memory a result takes over
    undecided: list[int]  # the results that the compiler may split as it likes
    has_status: bool  # the last result tells the engine whether an index was out of range


def parse(module: str) -> Signature:
    start = module.index("\nfunc.func public @main(") + 1
    main = module[start:]  # its callees come before it, and use the same names for their values
    head = main[: main.index("\n")]
    meshes = {
        name: {axis: int(size) for axis, size in re.findall(r'"(\w+)"=(\d+)', axes)}
        for name, axes in re.findall(r"sdy\.mesh (@\w+) = <\[([^\]]*)\]", module[:start])
    }
    arguments, results = (list(_ARRAY.finditer(part)) for part in head.split(") -> (", 1))
    last = re.findall(r"%\w+", main[main.rindex('"func.return"') :].partition(")")[0])[-1]
    return Signature(
        [_array(it, meshes) for it in arguments],
        [_array(it, meshes) for it in results],
        [i for i, it in enumerate(arguments) if it["alias"]],
        [i for i, it in enumerate(results) if meshes and it["shape"] and not it["mesh"]],
        results[-1][0].startswith("tensor<i32>") and f'{last} = "stablehlo.select"' in main,
    )
