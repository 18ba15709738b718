import pytest
import torch

import torch_xla
from podling.data import buckets
from support.parity import compiles


def test_a_bucket_holds_its_length_and_is_its_own_bucket():
    for length in range(1, 20000):
        size = buckets.bucket(length)
        assert length <= size == buckets.bucket(size)
        assert size < max(length + 16, length * 1.25)
    assert {buckets.bucket(length) for length in range(33, 65)} == {48, 64}


def test_a_batch_that_was_moved_is_padded_with_no_program():
    torch_xla.sync(wait=True)
    before, rows = compiles(), torch.arange(74).reshape(2, 37)
    padded = buckets.pad_right(rows.to("xla"), 48, -100)
    assert padded.is_xla
    assert padded.cpu().equal(torch.cat([rows, torch.full((2, 11), -100)], 1))
    assert compiles() == before


def test_a_batch_that_the_device_computes_is_not_read():
    rows = torch.ones(1, 2).to("xla") + 1
    padded = buckets.pad_right(rows, 3, 7)
    assert not buckets.is_readable(rows)
    assert padded.tolist() == [[2, 2, 7]]


def test_lengths_have_varied_from_the_second_on():
    model = torch.nn.Identity()
    answers = [buckets.have_varied(model, "train", (it,)) for it in (5, 5, 6, 5)]
    assert answers == [False, False, True, True]
    assert not buckets.have_varied(model, "eval", (7,))


@pytest.mark.parametrize(("value", "is_enabled"), [("", True), ("1", True), ("0", False)])
def test_a_variable_turns_buckets_off(monkeypatch, value, is_enabled):
    monkeypatch.setenv("PODLING_PAD_BATCHES", value)
    assert buckets.are_enabled() == is_enabled
