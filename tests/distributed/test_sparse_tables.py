"""Replicas train a table that asks for sparse gradients as one process does."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from support.jobs import Job

pytestmark = pytest.mark.long
job = Job(__file__, "fork", devices=2)


def train(device, ids, wrap=lambda it: it):
    torch.manual_seed(0)
    table = nn.Embedding(9, 3, sparse=True).to(device)
    model, optimizer = wrap(table), torch.optim.SparseAdam(table.parameters(), 0.1)
    for step in range(3):
        optimizer.zero_grad()
        # The second id has no gradient, and only one replica looks it up.
        looked_up = model((ids + step).to(device))
        looked_up[:, 0].square().mean().backward()
        optimizer.step()
    return table.weight.detach().cpu()


@job
def test_sparse_adam_under_ddp():
    dist.init_process_group("xla", init_method="xla://")
    ids = torch.tensor([[2, 1], [5, 4]])
    actual = train("xla", ids[dist.get_rank(), None], nn.parallel.DistributedDataParallel)
    torch.testing.assert_close(actual, train("cpu", ids))
