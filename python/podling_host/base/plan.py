"""How a model is spread over devices, and the file that says so."""

import dataclasses
import json
import math
import os
from dataclasses import dataclass

from podling_host.base import atomic

FORMAT = 1
# From the outermost, whose devices are the farthest apart.
AXES = ("data", "fsdp", "expert", "context", "tensor")
RECOMPUTE = ("auto", "none", "cheap", "all")
OFFLOAD = ("activations", "optimizer")
_MOST_BYTES = 1 << 16


@dataclass(frozen=True)
class Plan:
    """The size of each axis of the mesh, and how the repeated blocks run.

    `data` defaults to the number of slices, and `fsdp` to all devices that are left. `recompute` is
    one of RECOMPUTE, or one for each block. `offload` has any of OFFLOAD. With `parameters`, it
    suits only a model with so many.
    """

    data: int | None = None
    fsdp: int | None = None
    expert: int = 1
    context: int = 1
    tensor: int = 1
    recompute: str | tuple[str, ...] = "auto"
    parameters: int | None = None
    loop: bool = False
    offload: str | tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name in (*AXES, "parameters"):
            size, is_optional = getattr(self, name), name in ("data", "fsdp", "parameters")
            if not (type(size) is int and size >= 1) and not (size is None and is_optional):
                raise ValueError(f"Plan: {name} must be a whole number from 1, but is {size!r}.")
        if isinstance(self.recompute, list):
            object.__setattr__(self, "recompute", tuple(self.recompute))
        each = self.recompute if isinstance(self.recompute, tuple) else [self.recompute]
        if wrong := [it for it in each if it not in RECOMPUTE]:
            raise ValueError(f"Plan: recompute must be one of {RECOMPUTE}, but has {wrong[0]!r}.")
        listed = self.offload if isinstance(self.offload, list | tuple) else [self.offload]
        object.__setattr__(self, "offload", tuple(listed))
        if wrong := [it for it in listed if it not in OFFLOAD]:
            raise ValueError(f"Plan: offload may have any of {OFFLOAD}, but has {wrong[0]!r}.")
        if type(self.loop) is not bool:
            raise ValueError(f"Plan: loop must be true or false, but is {self.loop!r}.")
        if self.loop and "activations" in listed:
            raise ValueError("Plan: a loop cannot offload activations. Leave out one of the two.")

    def sizes(self, devices: int, slices: int = 1) -> dict[str, int]:
        """Of all axes, on so many devices."""
        sizes = {name: getattr(self, name) or 1 for name in AXES} | {"data": self.data or slices}
        if self.fsdp is None or self.data is None:
            free = "fsdp" if self.fsdp is None else "data"
            sizes[free] *= max(devices // math.prod(sizes.values()), 1)
        if math.prod(sizes.values()) != devices:
            product = " x ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
            raise ValueError(
                f"the plan has {product or 'one device'}, but there are {devices} device(s). "
                "Change those sizes, or leave out fsdp, which then takes what is left."
            )
        if sizes["data"] % slices:
            raise ValueError(
                f"the plan has data {sizes['data']}, but only that axis spans the {slices} slices. "
                "Make it a multiple of them."
            )
        return sizes

    def to_json(self) -> str:
        given = {name: it for name, it in dataclasses.asdict(self).items() if it}
        return json.dumps({"format": FORMAT, **given})

    def save(self, path: str | os.PathLike[str]) -> None:
        with atomic.write_through(path) as file:
            file.write(f"{self.to_json()}\n".encode())

    @classmethod
    def from_json(cls, text: str | bytes, source: str) -> "Plan":
        try:
            fields = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{source} is no plan, which is JSON: {error}") from None
        if not isinstance(fields, dict) or "format" not in fields:
            raise ValueError(f'{source} is no plan, which begins with {{"format": {FORMAT}.')
        if (found := fields.pop("format")) != FORMAT:
            raise ValueError(
                f"{source} has format {found!r}, and this Podling reads {FORMAT}. Upgrade it."
            )
        known = [it.name for it in dataclasses.fields(cls)]
        if unknown := [name for name in fields if name not in known]:
            raise ValueError(f"{source} has {unknown[0]!r}, but a plan's keys are {known}.")
        try:
            return cls(**fields)
        except ValueError as error:
            raise ValueError(f"{source}: {error}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        with open(path, "rb") as file:
            text = file.read(_MOST_BYTES + 1)
        if len(text) > _MOST_BYTES:
            raise ValueError(f"{path} is no plan, which has at most {_MOST_BYTES} bytes.")
        return cls.from_json(text, str(path))
