"""Each kind of op that takes a bucket gives the CPU's result, in one program for all counts."""

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import compiles
from support.selections import (
    ENDINGS,
    ROW_WISE,
    ROWS,
    assert_agrees,
    chain,
    mask_of,
    random_program,
)

pytestmark = pytest.mark.long

# None is another size of the programs.
COUNTS = (7, 9, 11, 8)

OTHERS = {
    "amax": lambda x, weight, labels, mask: x[mask].amax(0),
    "max": lambda x, weight, labels, mask: x[mask].max(),
    "min_dim": lambda x, weight, labels, mask: x[mask].min(0).values,
    "argmax": lambda x, weight, labels, mask: x[mask].argmax() + x[mask].argmin(0),
    "any_all": lambda x, weight, labels, mask: (x[mask] > 1).any(0) & (x[mask] > -2).all(0),
    "prod": lambda x, weight, labels, mask: x.detach()[mask].prod(0),
    "std": lambda x, weight, labels, mask: x[mask].std() + x[mask].var(0),
    "norm": lambda x, weight, labels, mask: x[mask].norm(),
    "logsumexp": lambda x, weight, labels, mask: x[mask].logsumexp(0),
    "accuracy": lambda x, weight, labels, mask: (x.argmax(1) == labels)[mask].float().mean(),
    "columns": lambda x, weight, labels, mask: (weight @ x.t()[:, mask]).sum(1),
    "masked_select": lambda x, weight, labels, mask: x[:, 0].masked_select(mask).mean(),
    "where": lambda x, weight, labels, mask: x[torch.where(mask)[0], labels[mask]],
    "two_dimensions": lambda x, weight, labels, mask: x[mask[:, None].expand_as(x)].mean(),
    "index_select": lambda x, weight, labels, mask: weight.index_select(1, labels[mask]),
    "sort": lambda x, weight, labels, mask: x[mask].sort(0, descending=True).values,
    "sort_integers": lambda x, weight, labels, mask: labels[mask].sort(stable=True).indices,
    "last_write_wins": lambda x, weight, labels, mask: x.detach().index_put(
        (labels[mask],), x.detach()[mask]
    ),
    "weighted_labels": lambda x, weight, labels, mask: F.cross_entropy(
        x[mask], labels[mask], weight.detach()[0].abs(), label_smoothing=0.1
    ),
    "bce": lambda x, weight, labels, mask: F.binary_cross_entropy(
        x[mask].sigmoid(), (x[mask] > 0).double()
    ),
    "cat": lambda x, weight, labels, mask: x[
        torch.cat([mask.nonzero()[:, 0], labels[mask], labels[:2]])
    ].mean(0),
    "from_the_host": lambda x, weight, labels, mask: (
        x[mask] * torch.linspace(0, 1, int(mask.cpu().sum()))[:, None].to(x.device)
    ),
}


def assert_steady(program):
    counts = [assert_agrees(program, count) for count in COUNTS]
    assert counts[1:] == [0] * (len(COUNTS) - 1)


@pytest.mark.parametrize("step", ROW_WISE, ids=range(len(ROW_WISE)))
def test_row_wise_ops(step):
    assert_steady(chain([step], ENDINGS[0]))


@pytest.mark.parametrize("ending", ENDINGS, ids=range(len(ENDINGS)))
def test_reductions_and_scatters(ending):
    assert_steady(chain(ROW_WISE[:2], ending))


@pytest.mark.parametrize("name", OTHERS)
def test_other_ops(name):
    assert_steady(OTHERS[name])


@pytest.mark.parametrize("seed", range(3, 33))
def test_random_programs(seed):
    program = random_program(seed)
    for count in (0, 1, 2 + seed % 10, ROWS):
        assert_agrees(program, count, seed)


def test_dropout_draws_as_for_the_exact_rows():
    x, mask = torch.randn(ROWS, 6), mask_of(7)
    results = []
    for rows in (x.to("xla")[mask.to("xla")], x[mask].to("xla")):
        torch_xla.manual_seed(0)
        results.append(F.dropout(rows).cpu())
    assert torch.equal(*results)


def test_a_masked_language_models_head_takes_a_few_programs():
    torch.manual_seed(0)
    hidden, head = torch.randn(8, 128, 256), torch.randn(300, 256)
    before, counts = compiles(), set()
    for _ in range(12):
        labels = torch.randint(300, (8, 128)).masked_fill(torch.rand(8, 128) > 0.15, -100)
        counts.add(int((labels >= 0).sum()))
        results = []
        for device in ("cpu", "xla"):
            weight, given = head.detach().to(device).requires_grad_(), labels.to(device)
            chosen = given >= 0
            loss = F.cross_entropy(F.linear(hidden.to(device)[chosen], weight), given[chosen])
            loss.backward()
            results.append((loss.detach().cpu(), weight.grad.cpu()))
        torch.testing.assert_close(*results)
    assert len(counts) > 8
    assert compiles() - before <= 4
