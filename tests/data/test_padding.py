import pytest
import torch

from podling import PadCollator


def test_dicts_are_padded_to_a_bucket_with_each_keys_value():
    samples = [
        {"input_ids": [5, 6, 7], "attention_mask": [1, 1, 1], "labels": [1, 2, 3], "id": "a"},
        {"input_ids": [], "attention_mask": [], "labels": [], "id": "b"},
    ]
    batch = PadCollator([2, 4, 8], value=9)(samples)
    assert batch["input_ids"].tolist() == [[5, 6, 7, 9], [9] * 4]
    assert batch["attention_mask"].tolist() == [[1, 1, 1, 0], [0] * 4]
    assert batch["labels"].tolist() == [[1, 2, 3, -100], [-100] * 4]
    assert (batch["input_ids"].dtype, batch["id"]) == (torch.int64, ["a", "b"])


def test_tuples_sides_and_keys():
    samples = [(torch.ones(length, 2), [0.0, 1.0], length) for length in (1, 3)]
    frames, one_hot, lengths = PadCollator([4], keys=[0], side="left")(samples)
    assert frames[..., 0].tolist() == [[0, 0, 0, 1], [0, 1, 1, 1]]
    assert (one_hot.shape, lengths.tolist()) == ((2, 2), [1, 3])


def test_by_default_the_buckets_are_powers_of_two():
    lengths = {PadCollator()([torch.ones(length)]).shape[1] for length in range(1, 130)}
    assert lengths == {16, 32, 64, 128, 256}


def test_nothing_is_cut_off():
    with pytest.raises(ValueError, match="length 5, but the largest bucket is 4"):
        PadCollator([4])([torch.ones(5)])
    with pytest.raises(ValueError, match="only in their first dimension"):
        PadCollator()([torch.ones(2, 3), torch.ones(2, 1)])
