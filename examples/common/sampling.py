"""Chooses which samples are held out and which form each batch.

All batches of a pass have one size, because every new shape compiles another program. The indices
stay on the host, and the same seed gives the same ones on every device.
"""

import math
from collections.abc import Callable, Sequence

import torch


def hold_out(labels: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Shuffled training and held-out indices, with a fifth of each class held out.

    The split has its own fixed seed, so runs with different seeds are scored on the same samples.
    """
    generator = torch.Generator().manual_seed(0)
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        members = (labels == label).nonzero().flatten()
        if len(members) > 1:
            chosen = torch.randperm(len(members), generator=generator)[: max(1, len(members) // 5)]
            held_out[members[chosen]] = True
    if not held_out.any():
        raise ValueError("every class has a single sample, so none can be held out; add more")
    order = torch.randperm(len(labels), generator=generator)
    return order[~held_out[order]], order[held_out[order]]


def training_batches(count: int, batch_size: int, epochs: int) -> torch.Tensor:
    """One row of indices per step. Each epoch shuffles anew and drops its incomplete batch."""
    size = min(batch_size, count)
    whole = count - count % size
    return torch.cat([torch.randperm(count)[:whole] for _ in range(epochs)]).view(-1, size)


def share_of_batches(
    count: int, batch_size: int, steps: int, rows: Sequence[int], first_pass: int = 0
) -> list[list[int]]:
    """Some `rows` of each step's batch, which is the same however many hosts share it.

    Each pass over the samples has its own order, and adds `count` times its number to the indices,
    so that a dataset can vary a sample from pass to pass.
    """
    passes = range(first_pass, first_pass + math.ceil(steps * batch_size / count))
    orders = [
        torch.randperm(count, generator=torch.Generator().manual_seed(n)) + n * count
        for n in passes
    ]
    return torch.cat(orders)[: steps * batch_size].view(steps, batch_size)[:, list(rows)].tolist()


@torch.no_grad()
def accuracy(
    logits_of: Callable[[torch.Tensor], torch.Tensor], labels: torch.Tensor, batch_size: int
) -> float:
    """The share of samples classified rightly; `logits_of` takes a batch of indices."""
    count = len(labels)
    size = min(batch_size, count)
    # The last batch wraps around to keep its shape, and the repeats are cut off before counting.
    batches = (torch.arange(count + -count % size) % count).view(-1, size)
    predictions = torch.cat([logits_of(batch).argmax(1).cpu() for batch in batches])
    return int((predictions[:count] == labels).sum()) / count
