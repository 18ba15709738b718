"""Programs on the rows that a mask selects, for a table `x` of 12 by 5."""

import random

import torch
import torch.nn.functional as F

import torch_xla
from support.parity import compiles, no_fallback

ROWS, WIDTH = 12, 5


def mask_of(count, seed=0):
    return torch.randperm(ROWS, generator=torch.Generator().manual_seed(seed + count)) < count


def run(program, mask, device, seed=0):
    """The result of program(x, weight, labels, mask), and the gradients of the first two."""
    generator = torch.Generator().manual_seed(seed)
    x, weight = (
        torch.randn(rows, WIDTH, dtype=torch.float64, generator=generator)
        .to(device)
        .requires_grad_()
        for rows in (ROWS, WIDTH)
    )
    labels = torch.randint(WIDTH, (ROWS,), generator=generator).to(device)
    result = program(x, weight, labels, mask.to(device))
    gradients = ()
    if result.requires_grad:
        gradients = torch.autograd.grad(result.sin().sum(), (x, weight), materialize_grads=True)
    return [it.detach().cpu() for it in (result, *gradients)]


def assert_agrees(program, count, seed=0):
    """Returns the number of compiles."""
    mask = mask_of(count, seed)
    torch_xla.sync()
    before = compiles()
    with no_fallback():
        actual = run(program, mask, "xla", seed)
    torch.testing.assert_close(actual, run(program, mask, "cpu", seed), equal_nan=True)
    return compiles() - before


def _in_place(rows, weight, labels):
    rows = rows.clone()
    rows[:, 1] *= 2
    rows[:, 2:4] = weight[0, :2]
    return rows


# Each keeps the rows. The first ones make their padding infinite or not a number.
ROW_WISE = [
    lambda rows, weight, labels: rows + (1 / torch.ones_like(rows).cumsum(1)).log(),
    lambda rows, weight, labels: rows.softmax(0).log(),
    lambda rows, weight, labels: rows @ weight,
    lambda rows, weight, labels: F.linear(rows, weight, weight[0]).tanh(),
    lambda rows, weight, labels: rows - rows.mean(0),
    lambda rows, weight, labels: rows / (rows.norm(dim=1, keepdim=True) + 1),
    lambda rows, weight, labels: F.layer_norm(rows, (WIDTH,), weight[0], weight[1]),
    lambda rows, weight, labels: rows.log_softmax(1),
    lambda rows, weight, labels: rows * F.embedding(labels, weight),
    lambda rows, weight, labels: rows + F.one_hot(labels, WIDTH),
    lambda rows, weight, labels: rows * rows.gather(1, labels[:, None]),
    lambda rows, weight, labels: torch.where(rows > 0, rows, 0.1 * rows.square()),
    lambda rows, weight, labels: torch.cat([rows[:, 2:], rows[:, :2]], 1),
    lambda rows, weight, labels: torch.stack(rows.unbind(1)[::-1], 1),
    lambda rows, weight, labels: rows.flatten().cos().view(-1, WIDTH),
    lambda rows, weight, labels: (rows.t() * weight[:, :1]).t(),
    lambda rows, weight, labels: rows * torch.arange(len(rows), device=rows.device)[:, None],
    lambda rows, weight, labels: rows[rows[:, 0].argsort()],
    lambda rows, weight, labels: rows.float().double(),
    _in_place,
]

# These need the exact rows.
EXACT = [
    lambda rows, weight, labels: rows.flip(0),
    lambda rows, weight, labels: rows.roll(1, 0),
    lambda rows, weight, labels: (rows @ rows.t()).softmax(1) @ rows,
    lambda rows, weight, labels: rows.t().contiguous().flatten().view(-1, WIDTH),
    lambda rows, weight, labels: torch.cat([rows[1:], rows[:1]]),
]


def _written_back(rows, x, mask, labels):
    x = x.clone()
    x[mask] += rows
    return x


ENDINGS = [
    lambda rows, x, mask, labels: rows,
    lambda rows, x, mask, labels: rows.sum(),
    lambda rows, x, mask, labels: rows.mean(),
    lambda rows, x, mask, labels: rows.sum(0),
    lambda rows, x, mask, labels: rows.t() @ rows,
    lambda rows, x, mask, labels: F.cross_entropy(rows, labels),
    lambda rows, x, mask, labels: F.mse_loss(rows, x[mask]),
    lambda rows, x, mask, labels: F.smooth_l1_loss(rows, x[mask], reduction="sum"),
    lambda rows, x, mask, labels: F.binary_cross_entropy_with_logits(rows, x[mask].sigmoid()),
    lambda rows, x, mask, labels: x[:WIDTH].index_add(0, labels, rows),
    lambda rows, x, mask, labels: x.index_put((labels,), rows, accumulate=True),
    lambda rows, x, mask, labels: x.index_copy(0, mask.nonzero()[:, 0], rows),
    lambda rows, x, mask, labels: x.scatter_add(0, labels[:, None].expand_as(rows), rows),
    lambda rows, x, mask, labels: rows[labels > 1].sum(0),
    _written_back,
]


def chain(steps, ending):
    def program(x, weight, labels, mask):
        rows, labels = x[mask], labels[mask]
        for step in steps:
            rows = step(rows, weight, labels)
        return ending(rows, x, mask, labels)

    return program


def random_program(seed):
    choose = random.Random(seed)
    return chain(choose.choices(ROW_WISE + EXACT, k=choose.randint(1, 4)), choose.choice(ENDINGS))
