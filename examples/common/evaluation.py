"""Accuracy over all replicas or hosts, with each sample loaded and counted once."""

from collections.abc import Sized
from typing import Any

import torch
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Dataset, default_collate

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from common.streaming import PackedImages
from torch_xla.distributed.parallel_loader import MpDeviceLoader

NO_LABEL = -1  # for padding, since no prediction equals it


def _with_padding_unlabelled(samples: list[Any]) -> Any:
    return default_collate([(image, label if real else NO_LABEL) for image, label, real in samples])


@torch.no_grad()
def accuracy(
    model: nn.Module,
    data: Dataset[Any] | PackedImages,
    batch_size: int,
    input_sharding: xs.ShardingSpec | None = None,
) -> float:
    assert isinstance(data, Sized)
    if isinstance(data, PackedImages):
        rows = input_sharding.local_rows(batch_size) if input_sharding else list(range(batch_size))
        part = data.part(batch_size * xr.world_size(), rows, shuffle=False, remainder="mask")
        loader = DataLoader(part, len(rows), collate_fn=_with_padding_unlabelled)
    elif input_sharding:  # the hosts run one program, so the last batch is as large as the others
        rows = input_sharding.local_rows(batch_size)
        batches = [[start + row for row in rows] for start in range(0, len(data), batch_size)]
        padding: Any = [(data[0][0], NO_LABEL)] * batch_size
        loader = DataLoader(ConcatDataset([data, padding]), batch_sampler=batches)
    else:  # no collective runs here, so the replicas' shares need not be equal
        share = range(xr.global_ordinal(), len(data), xr.world_size())
        loader = DataLoader(data, batch_size, sampler=share)
    device = torch_xla.device()
    right = torch.zeros((), dtype=torch.int64, device=device)
    model.eval()
    for images, labels in MpDeviceLoader(loader, device, input_sharding=input_sharding):
        right += (model(images).argmax(1) == labels).sum()
    model.train()
    count = right.item()
    return (xm.mesh_reduce("right", count, sum) if xr.world_size() > 1 else count) / len(data)
