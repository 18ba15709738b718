"""Devices arranged in named axes, and partition specs over them."""

import ast
import math
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np

from podling import _engine
from podling.job import topology
from podling.runtime import ranks
from podling.runtime.devices import device_attributes
from podling.spmd import placement

Axis = int | str
PartitionSpec = Sequence[Axis | Sequence[Axis] | None]


class Mesh:
    """All devices, numbered from 0, in row-major order over `mesh_shape`."""

    def __init__(
        self, device_ids: Any, mesh_shape: Sequence[int], axis_names: Sequence[str] | None = None
    ) -> None:
        self.device_ids = np.asarray(device_ids).reshape(-1)
        self.mesh_shape = tuple(int(size) for size in mesh_shape)
        self.axis_names = None if axis_names is None else tuple(axis_names)
        count = topology.count()
        if min(self.mesh_shape, default=0) < 1 or math.prod(self.mesh_shape) != count:
            raise ValueError(
                f"Mesh: the shape {self.mesh_shape} must hold all {count} device(s). Build it from "
                "xr.global_runtime_device_count(); on the CPU, CPU_NUM_DEVICES sets that."
            )
        if sorted(self.device_ids.tolist()) != list(range(count)):
            raise ValueError(
                f"Mesh: expected each device id from 0 to {count - 1} once, "
                f"but got {self.device_ids.tolist()}."
            )
        names = self.axis_names
        if names is not None and not len(names) == len(set(names)) == len(self.mesh_shape):
            raise ValueError(
                f"Mesh: expected {len(self.mesh_shape)} different axis names, but got {names}."
            )
        # What a compiled graph holds of it: torch.compile would take an array for a tensor.
        plain_names = names and tuple(map(str, names))
        self._text = f"Mesh({self.device_ids.tolist()}, {self.mesh_shape}, {plain_names})"
        ranks.announce_host()  # every host makes the mesh, but perhaps only one a sharding report

    def size(self) -> int:
        return len(self.device_ids)

    def shape(self) -> OrderedDict[Axis, int]:
        names = self.axis_names or range(len(self.mesh_shape))
        return OrderedDict(zip(names, self.mesh_shape, strict=True))

    def get_logical_mesh(self) -> np.ndarray[Any, Any]:
        return self.device_ids.reshape(self.mesh_shape)

    def get_axis_name_idx(self, name: str) -> int:
        return self._index("Mesh", name)

    def get_op_sharding(self, partition_spec: PartitionSpec) -> _engine.Sharding:
        return self.sharding("get_op_sharding", partition_spec)

    def get_jax_mesh(self) -> Any:
        """For `shard_map` within `call_jax`. It is abstract, since JAX has none of the devices."""
        from jax.sharding import AbstractMesh

        return AbstractMesh(self.mesh_shape, tuple(map(str, self.shape())))

    def __repr__(self) -> str:
        return self._text

    @staticmethod
    def from_str(mesh_str: str) -> "Mesh | None":
        """The inverse of `str`; None for any other text."""
        try:
            return Mesh(*ast.literal_eval(mesh_str.removeprefix("Mesh")))
        except (SyntaxError, TypeError, ValueError):
            return None

    def _index(self, op: str, axis: Any) -> int:
        if isinstance(axis, str) and axis in (self.axis_names or ()):
            return list(self.shape()).index(axis)
        if isinstance(axis, int | np.integer) and 0 <= axis < len(self.mesh_shape):
            return int(axis)
        raise ValueError(
            f"{op}: the mesh has no axis {axis!r}. Its axes are {tuple(self.shape())}."
        )

    def sharding(self, op: str, spec: PartitionSpec) -> _engine.Sharding:
        """Raises in the name of `op` unless the spec suits this mesh."""
        if not isinstance(spec, tuple | list):
            raise TypeError(
                f"{op}: expected a tuple with one entry per dimension, such as ('data', None), "
                f"but got {spec!r}."
            )
        entries = [() if e is None else e if isinstance(e, tuple | list) else (e,) for e in spec]
        axes = [[self._index(op, axis) for axis in entry] for entry in entries]
        used = [axis for entry in axes for axis in entry]
        if len(set(used)) < len(used):
            raise ValueError(
                f"{op}: the spec {spec} uses a mesh axis twice. Each splits one dimension."
            )
        names = [str(name) for name in self.axis_names or ()]
        return _engine.sharding(self.mesh_shape, self.device_ids.tolist(), names, axes)


def _slices() -> list[dict[int, dict[str, Any]]]:
    """For each, the attributes of its devices by their numbers."""
    found: dict[int, dict[int, dict[str, Any]]] = {}
    for number, attributes in enumerate(device_attributes()):
        found.setdefault(attributes.get("slice_index", 0), {})[number] = attributes
    return [devices for _, devices in sorted(found.items())]


def slice_count() -> int:
    return len(_slices())


class HybridMesh(Mesh):
    """A mesh whose `ici_mesh_shape` lies within a slice and whose `dcn_mesh_shape` spans slices.
    The last axes get the closest devices, so put the busiest last."""

    def __init__(
        self,
        *,
        ici_mesh_shape: Sequence[int],
        dcn_mesh_shape: Sequence[int] | None = None,
        axis_names: Sequence[str] | None = None,
    ) -> None:
        ici = tuple(ici_mesh_shape)
        dcn = tuple(dcn_mesh_shape or [1] * len(ici))
        if len(dcn) != len(ici):
            raise ValueError(f"HybridMesh: {ici} and {dcn} must have the same number of axes.")
        slices, each = _slices(), math.prod(ici)
        found = f"{len(slices)} slice(s) of {len(slices[0])} device(s)"
        if len(slices) == 1 and each > 0:  # it is dealt into as many as are asked for
            devices = list(slices[0].items())
            slices = [dict(devices[i : i + each]) for i in range(0, len(devices), each)]
        if min(ici + dcn, default=0) < 1 or list(map(len, slices)) != [each] * math.prod(dcn):
            raise ValueError(
                f"HybridMesh: there are {found}, but dcn_mesh_shape is {dcn} and ici_mesh_shape "
                f"is {ici}."
            )
        placed = [placement.arrange(devices, ici) for devices in slices]
        shape = tuple(across * within for across, within in zip(dcn, ici, strict=True))
        interleaved = [i + side * len(ici) for i in range(len(ici)) for side in (0, 1)]
        super().__init__(np.reshape(placed, dcn + ici).transpose(interleaved), shape, axis_names)


def get_1d_mesh(axis_name: str | None = None) -> Mesh:
    count = topology.count()
    return Mesh(range(count), (count,), None if axis_name is None else (axis_name,))


_global_mesh: Mesh | None = None


def set_global_mesh(mesh: Mesh) -> None:
    global _global_mesh
    _global_mesh = mesh


def get_global_mesh() -> Mesh | None:
    return _global_mesh
