import pytest
import torch

from common.sampling import accuracy, hold_out, share_of_batches, training_batches


def test_a_fifth_of_each_class_is_held_out_whatever_the_seed():
    labels = torch.tensor([0] * 20 + [1] * 10 + [2] * 2 + [3])
    training, held_out = hold_out(labels)
    assert labels[held_out].bincount(minlength=4).tolist() == [4, 2, 1, 0]
    assert sorted(torch.cat([training, held_out]).tolist()) == list(range(33))
    torch.manual_seed(1)
    assert hold_out(labels)[1].tolist() == held_out.tolist()


def test_nothing_can_be_held_out_of_single_samples():
    with pytest.raises(ValueError, match="every class has a single sample"):
        hold_out(torch.tensor([0, 1]))


def test_an_epoch_has_whole_batches_and_repeats_no_sample():
    batches = training_batches(10, batch_size=4, epochs=3)
    assert batches.shape == (6, 4)
    assert [len(epoch.unique()) for epoch in batches.view(3, 8)] == [8, 8, 8]


def test_a_set_smaller_than_a_batch_is_one_batch():
    assert training_batches(3, batch_size=50, epochs=1).sort().values.tolist() == [[0, 1, 2]]


def test_hosts_share_the_batches_that_one_host_would_load():
    whole = torch.tensor(share_of_batches(6, 4, steps=3, rows=range(4)))
    assert [sorted(each) for each in whole.view(2, 6).tolist()] == [[*range(6)], [*range(6, 12)]]
    assert share_of_batches(6, 4, steps=3, rows=[1, 3]) == whole[:, [1, 3]].tolist()
    assert share_of_batches(6, 6, 1, range(6), first_pass=1) == whole.view(2, 6)[1:].tolist()


@pytest.mark.parametrize(("batch_size", "sizes"), [(4, [4, 4]), (5, [5]), (50, [5])])
def test_accuracy_counts_each_sample_once_in_batches_of_one_size(batch_size, sizes):
    logits = torch.eye(2)[[0, 1, 1, 0, 0]]
    seen = []

    def logits_of(batch):
        seen.append(len(batch))
        return logits[batch]

    assert accuracy(logits_of, torch.tensor([0, 1, 1, 1, 1]), batch_size) == 0.6
    assert seen == sizes
