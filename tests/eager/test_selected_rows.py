"""Rows that a mask or a list selects are held in buckets."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import assert_parity, compiles, no_host_read
from support.selections import ROWS, assert_agrees, mask_of, random_program


@pytest.mark.parametrize("seed", range(3))
def test_random_programs_agree_for_no_row_one_row_and_a_full_bucket(seed):
    program = random_program(seed)
    for count in (0, 1, 7, ROWS):
        assert_agrees(program, count, seed)


def test_a_masked_loss_and_its_gradients_take_one_program():
    def loss(x, weight, labels, mask):
        return F.cross_entropy(x[mask] @ weight, labels[mask]) + x[mask].mean()

    assert [assert_agrees(loss, count) for count in (3, 7, 9, 11)] == [1, 0, 0, 0]


def test_a_mask_is_counted_once():
    x = torch.arange(8.0).to("xla")
    mask = x > 2
    rows = x[mask]
    with no_host_read():
        x[mask] += rows
    assert x.tolist() == [0, 1, 2, 6, 8, 10, 12, 14]


def test_lists_get_a_bucket_once_their_lengths_vary():
    table = torch.randn(23, 3)
    on_device, counts = table.to("xla"), []
    for length in range(2, 9):
        positions, before = [-1 - 2 * it for it in range(length)], compiles()
        torch.testing.assert_close(on_device[positions].sum(0).cpu(), table[positions].sum(0))
        counts.append(compiles() - before)
    assert counts[3:] == [0] * 4


@pytest.mark.parametrize("position", [4, -5])
def test_an_index_into_the_padding_raises(position):
    rows = torch.arange(ROWS).to("xla")[mask_of(4).to("xla")]
    with pytest.raises(IndexError, match="out of bounds"):
        rows[torch.tensor([0, position]).to("xla")].cpu()
    assert rows[torch.tensor([-1, 3]).to("xla")].tolist() == [mask_of(4).nonzero().max()] * 2


def test_a_bad_index_among_the_rows_raises():
    ids = torch.tensor([1, 9, 2, 0]).to("xla")
    with pytest.raises(IndexError, match="out of bounds"):
        F.embedding(ids[ids > 0], torch.ones(3, 2).to("xla")).cpu()


def test_padding_never_raises():
    def checked(ids, table):
        kept = ids[ids > 0]
        # Positions count on into the padding, and these two go wrong just after the last row.
        rest = len(kept) - torch.arange(len(kept), device=ids.device)
        return kept // rest, table[kept.cumsum(0)], F.embedding(rest - 1, table)

    assert_parity(checked, torch.tensor([-7, 1, 0, 2, -1, 1]), torch.randn(5, 2))


def test_rows_of_other_counts_do_not_mix():
    x = torch.arange(ROWS).to("xla")
    with pytest.raises(RuntimeError, match=r"\(5\) must match the size of tensor b \(4\)"):
        x[x < 5] + x[x < 4]


def test_no_one_sees_the_padding():
    x = torch.randn(3, ROWS)
    rows, expected = x.to("xla")[:, mask_of(5).to("xla")], x[:, mask_of(5)]
    assert (rows.stride(), rows.untyped_storage().nbytes()) == (expected.stride(), 15 * 4)
    torch.save(rows, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())).cpu(), expected)
    assert torch.equal(copy.deepcopy(rows).cpu(), expected)
    assert torch.equal(rows.view(torch.int32).neg().cpu(), expected.view(torch.int32).neg())
    for it in (rows, expected):
        it[1, 2:] = 7
        it.view(-1)[4:6] = 8
    assert torch.equal(rows.cpu(), expected)


def test_pruned_weights_train_and_survive_a_failed_step():
    def train(weight, mask):
        weight = torch.nn.Parameter(weight[mask])
        optimizer = torch.optim.Adam([weight], 0.1)
        for _ in range(2):
            optimizer.zero_grad()
            weight.sin().sum().backward()
            optimizer.step()
        return weight.detach()

    assert_parity(train, torch.randn(ROWS, 3), mask_of(5))
    rows = torch.arange(8.0).to("xla")[torch.arange(8).to("xla") > 4]
    torch_xla.sync()
    rows += rows[torch.tensor([9]).to("xla")]
    with pytest.raises(IndexError):
        torch_xla.sync(wait=True)
    assert rows.tolist() == [5, 6, 7]


def test_a_replay_takes_rows_with_and_without_padding():
    @torch.compile(backend="openxla")
    def doubled(rows):
        return rows.mul_(2) + 1

    x = torch.arange(8.0).to("xla")
    for make in [lambda: x[x > 4], lambda: x[5:].clone()] * 3:
        rows = make()
        assert (doubled(rows).tolist(), rows.tolist()) == ([11, 13, 15], [10, 12, 14])
