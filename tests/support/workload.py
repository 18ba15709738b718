"""One small training run, against which every way of using several devices is compared."""

import torch
import torch.nn.functional as F

import podling
import torch_xla
from support.parity import compiles
from torch_xla.debug import metrics
from vit_spmd.model import VisionTransformer

STEPS, BATCH = 10, 8


def model(**options):
    torch.manual_seed(0)
    return VisionTransformer(8, 8, 4, **{"width": 16, "depth": 1, "heads": 2, **options})


def batches(size=BATCH):
    generator = torch.Generator().manual_seed(1)
    return [
        (
            torch.randn(size, 3, 8, 8, generator=generator),
            torch.randint(8, (size,), generator=generator),
        )
        for _ in range(STEPS)
    ]


def optimizer_for(network):
    # Adam would turn the rounding noise in the keys' bias, whose gradient is zero, into steps.
    return torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)


def loss_of(network, batch):
    return F.cross_entropy(network(batch[0]), batch[1])


def train(network, data, step=None):
    """Returns the losses, unread."""
    optimizer, losses = optimizer_for(network), []
    for batch in data:
        optimizer.zero_grad()
        loss = loss_of(network, batch)
        loss.backward()
        step(optimizer) if step else optimizer.step()
        losses.append(loss.detach())
    return losses


def train_captured(network, data, step=None):
    optimizer, replays = optimizer_for(network), metrics.counter_value("Replay") or 0

    @podling.capture
    def train_on(batch):
        optimizer.zero_grad()
        loss = loss_of(network, batch)
        loss.backward()
        step(optimizer) if step else optimizer.step()
        return loss

    losses = [train_on(batch) for batch in data]
    assert (metrics.counter_value("Replay") or 0) - replays >= STEPS - 3
    return losses


def assert_cpu_losses(losses, data=None):
    expected = train(model(), data or batches())
    torch.testing.assert_close(torch.tensor(losses), torch.stack(expected), rtol=0, atol=1e-4)


def _runs():
    torch_xla.sync(wait=True)
    return metrics.metric_data("ExecuteTime")[0], compiles()


def one_program_a_step(loader, warm_up=3):
    """Yields the loader's batches. After the first few, each must cost one run and no compile."""
    for number, batch in enumerate(loader):
        if number == warm_up:
            runs, compiled = _runs()
        yield batch
    assert _runs() == (runs + number + 1 - warm_up, compiled), (_runs(), runs, compiled)
