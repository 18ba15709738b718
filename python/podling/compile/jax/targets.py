"""What the bridge needs to know of the device that a program is for."""

import re
from typing import NamedTuple

from podling import _engine

_TPU = re.compile(r"TPU(?: v)?(\d+)")
_STAND_IN = "TPU v5 lite"
_WITH_TWO_CORES = ("TPU v4", "TPU v5", "TPU v5p")


class Target(NamedTuple):
    platform: str
    kind: str
    interpreted: bool

    @property
    def runs_mosaic(self) -> bool:
        """Everywhere else, Pallas's interpreter turns a kernel into plain StableHLO."""
        return self.platform == "tpu" and not self.interpreted

    @property
    def tpu_kind(self) -> str:
        return self.kind if _TPU.match(self.kind) else _STAND_IN

    @property
    def tpu_generation(self) -> int:
        return int(_TPU.findall(self.tpu_kind)[0])

    @property
    def tpu_cores(self) -> int:
        return 2 if self.tpu_kind in _WITH_TWO_CORES else 1


def current() -> Target:
    target = _engine.target()
    return Target(target.platform, target.kind, target.interpreted)
