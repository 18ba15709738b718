"""Accuracy over all replicas, with each sample counted once."""

from collections.abc import Sized
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader


@torch.no_grad()
def accuracy(model: nn.Module, data: Dataset[Any], batch_size: int, **loader_options: Any) -> float:
    assert isinstance(data, Sized)
    # No collective runs here, so the replicas' shares need not be equal.
    share = range(xr.global_ordinal(), len(data), xr.world_size())
    loader = DataLoader(data, batch_size, sampler=share)
    device = torch_xla.device()
    right = torch.zeros((), dtype=torch.int64, device=device)
    model.eval()
    for images, labels in MpDeviceLoader(loader, device, **loader_options):
        right += (model(images).argmax(1) == labels).sum()
    model.train()
    count = right.item()
    return (xm.mesh_reduce("right", count, sum) if xr.world_size() > 1 else count) / len(data)
