"""Splits tensors over four devices, in every way that a user could."""

import torch_xla.distributed.spmd as xs


def split_at_random(tensor, random):
    """Gives each axis of a mesh to a dimension, even one that it does not divide, or to none."""
    mesh = xs.Mesh(range(4), (2, 2), ("x", "y"))
    axes = [[] for _ in range(tensor.dim())]
    for name in random.sample(mesh.axis_names, 2):
        if axes and random.random() < 0.85:
            random.choice(axes).append(name)
    spec = tuple(tuple(names) or None for names in axes)
    xs.mark_sharding(tensor, mesh, spec)
    return spec
