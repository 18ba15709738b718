"""For the cases of a Job that use torch.distributed, with Gloo beside xla."""

import torch.distributed as dist

import torch_xla.core.xla_model as xm

_groups = {}


def start():
    if not dist.is_initialized():
        dist.init_process_group("xla", init_method="xla://")
    return dist.get_rank()


def groups(device, members):
    """Every rank must ask for it, the first time."""
    start()
    key = device, tuple(members)
    if key not in _groups:
        _groups[key] = dist.new_group(list(members), backend="xla" if device == "xla" else "gloo")
    return _groups[key]


def everyone(value):
    return xm.mesh_reduce("everyone", value, list)


def own_share(batches):
    return [[it.chunk(dist.get_world_size())[dist.get_rank()] for it in batch] for batch in batches]
