"""Splits tensors over 4, 8 or 16 devices, in every way that a user could."""

import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr


def split_at_random(tensor, random):
    """Gives each axis of a mesh to a dimension, even one that it does not divide, or to none."""
    count = xr.global_runtime_device_count()
    rank = count.bit_length() - 1
    mesh = xs.Mesh(range(count), (2,) * rank, tuple("xyzw"[:rank]))
    axes = [[] for _ in range(tensor.dim())]
    for name in random.sample(mesh.axis_names, rank):
        if axes and random.random() < 0.85:
            random.choice(axes).append(name)
    spec = tuple(tuple(names) or None for names in axes)
    xs.mark_sharding(tensor, mesh, spec)
    return spec
