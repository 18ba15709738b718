import collections
import copy
import itertools
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import ChainDataset, DataLoader

import podling
from podling.data import order
from support.shards import pack_numbers
from torch_xla.distributed.parallel_loader import MpDeviceLoader

COUNT = 101

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    return pack_numbers(folder / "source", folder / "pack", COUNT, per_shard=9)


def ranks(url, world, **options):
    return [
        podling.data.ShardedDataset(url, rank=r, world_size=world, **options) for r in range(world)
    ]


def ids(samples):
    return [sample[0] for sample in samples]


def noisy(number):
    return number + (torch.rand(()).item() + random.random() + np.random.rand()) / 3


def listed(batches):
    return [batch[0].tolist() for batch in batches]


@pytest.mark.parametrize(("world", "batch_size"), [(1, 1), (1, 8), (3, 5), (8, 4), (16, 6)])
def test_an_epoch_has_each_sample_once_and_the_remainder_is_as_documented(
    numbers, world, batch_size
):
    step = world * batch_size
    dropped, padded, masked = (
        [list(it) for it in ranks(numbers, world, batch_size=batch_size, remainder=remainder)]
        for remainder in ("drop", "pad", "mask")
    )
    assert {len(it) for it in dropped} == {COUNT // step * batch_size}
    assert len(set(ids(itertools.chain(*dropped)))) == COUNT - COUNT % step
    assert {len(it) for it in padded + masked} == {-(-COUNT // step) * batch_size}
    assert len(ranks(numbers, world, batch_size=batch_size, remainder="pad")[0]) == len(padded[0])
    assert set(ids(itertools.chain(*padded))) == set(range(COUNT))
    real = [(number, label) for number, label, is_real in itertools.chain(*masked) if is_real]
    assert sorted(real) == [(i, i % 3) for i in range(COUNT)]


def test_evaluation_counts_once_with_fewer_samples_than_ranks(tmp_path):
    url = pack_numbers(tmp_path / "source", tmp_path / "pack", 3, 2)
    parts = [list(it) for it in ranks(url, 5, batch_size=4, shuffle=False, remainder="mask")]
    assert [len(part) for part in parts] == [4] * 5
    assert sorted(number for number, _, real in itertools.chain(*parts) if real) == [0, 1, 2]
    with pytest.raises(ValueError, match=r"3 samples .* do not fill one batch of 4"):
        iter(podling.data.ShardedDataset(url, batch_size=4, remainder="drop"))


@pytest.mark.parametrize(("world", "batch_size"), [(1, 8), (3, 5), (7, 2), (16, 6), (120, 1)])
def test_by_default_training_has_every_sample_in_full_batches(numbers, world, batch_size):
    loaders = [DataLoader(it, batch_size) for it in ranks(numbers, world, batch_size=batch_size)]
    parts = [listed(loader) for loader in loaders]
    assert {len(part) for part in parts} == {len(loaders[0])}
    assert {len(batch) for part in parts for batch in part} == {batch_size}
    assert {number for part in parts for batch in part for number in batch} == set(range(COUNT))


@pytest.mark.parametrize(("world", "workers"), [(1, 0), (1, 2), (3, 0)])
def test_by_default_evaluation_has_each_sample_once(numbers, world, workers):
    parts = ranks(numbers, world, batch_size=8, shuffle=False)
    loaders = [DataLoader(it, 8, num_workers=workers) for it in parts]
    batches = [listed(loader) for loader in loaders]
    assert {len(it) for it in batches + loaders} == {-(-COUNT // (8 * world))}
    assert sorted(itertools.chain(*itertools.chain(*batches))) == list(range(COUNT))


def test_a_test_split_is_evaluation_however_it_is_named():
    sample = Path(__file__).parent / "pack-v1"
    for source in [(sample, "test"), (sample / "test-*.tar",)]:
        data = podling.data.ShardedDataset(*source, batch_size=64)
        assert [len(labels) for _, labels in DataLoader(data, 64)] == [2]


def test_evaluation_that_would_leave_a_rank_waiting_is_refused(numbers):
    for data in ranks(numbers, 2, shuffle=False):
        with pytest.raises(ValueError, match=r"2 ranks cannot read 101 samples.*remainder='mask'"):
            iter(DataLoader(data, 10))
    parts = ranks(numbers, 2, shuffle=False, remainder="keep")
    assert [len(listed(DataLoader(it, 10))) for it in parts] == [5, 6]


def test_the_last_step_can_have_its_padding_on_the_last_ranks():
    chance = random.Random(0)
    for _ in range(100):
        counts = [chance.randrange(1, 12) for _ in range(chance.randrange(1, 6))]
        plan, world, size = order.Order(counts, 0, 0, 2), *chance.choices(range(1, 6), k=2)
        pieces = plan.remaining(())
        stop = order.length(sum(counts), world, 0, size, True)
        windows = [
            it for r in range(world) for it in plan.windows(pieces, r, world, 0, stop - size)
        ]
        for rank in range(world):
            last = list(plan.last_step(pieces, rank, world, stop - size, stop))
            assert sum(len(it.rows) for it in last) == size
            windows += last
        samples = [pair for it in windows for pair in zip(it.shards, it.rows, strict=True)]
        assert len(set(samples[: sum(counts)])) == sum(counts)


def test_the_order_follows_seed_and_epoch(numbers):
    def order_of(seed, epoch, **options):
        data = podling.data.ShardedDataset(numbers, seed=seed, **options)
        data.set_epoch(epoch)
        return tuple(ids(data))

    assert order_of(0, 0) == order_of(0, 0)
    assert len({order_of(seed, epoch) for seed in (0, 1) for epoch in (0, 1)}) == 4
    assert order_of(0, 0, shuffle=False) == order_of(1, 1, shuffle=False)
    shard_of = {number: place // 9 for place, number in enumerate(order_of(0, 0, shuffle=False))}
    assert 1 < len({shard_of[number] for number in order_of(0, 0)[:12]}) <= 4


def test_any_history_of_world_sizes_yields_each_sample_once():
    chance = random.Random(0)
    for _ in range(150):
        counts = [chance.randrange(12) for _ in range(chance.randrange(1, 9))] + [1]
        plan = order.Order(counts, chance.randrange(9), 0, chance.randrange(4))
        seen, stages = collections.Counter(), ()
        for is_last in (False, False, True):
            pieces, world = plan.remaining(stages), chance.randrange(1, 6)
            stop = order.length(order.size_of(pieces), world, 0, chance.randrange(1, 5), True)
            taken = stop if is_last else chance.randint(0, stop // 2)
            middle = chance.randint(0, taken)
            for rank, span in itertools.product(range(world), [(0, middle), (middle, taken)]):
                windows = list(plan.windows(pieces, rank, world, *span))
                assert sum(len(it.rows) for it in windows) == span[1] - span[0]
                for it in windows:
                    seen.update(
                        zip(it.shards.tolist(), it.rows.tolist(), strict=True) if it.real else ()
                    )
            stages += ((world, taken),)
        assert seen == {(shard, row): 1 for shard, n in enumerate(counts) for row in range(n)}


def test_batches_are_the_same_at_any_worker_count(numbers):
    data = ranks(numbers, 2, batch_size=4, transform=noisy)[1]
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].tolist()
    alone = listed(data.track(DataLoader(data, 4)))
    assert torch.equal(states[0], torch.get_rng_state())
    assert states[1:] == (random.getstate(), np.random.get_state()[1].tolist())
    assert len({value % 1 for batch in alone for value in batch}) == len(data) == 52

    loader = DataLoader(data, 4, num_workers=3, persistent_workers=True)
    second = listed(loader)
    data.set_epoch(1)
    assert second == listed(DataLoader(data, 4)) != alone
    data.set_epoch(0)
    assert listed(loader) == alone
    assert len(loader) == len(alone)


def test_ranks_have_equal_batches_though_the_dataset_was_not_told_their_size(numbers):
    parts = [listed(DataLoader(it, 8, num_workers=2)) for it in ranks(numbers, 2, remainder="pad")]
    assert [len(batch) for batch in parts[0]] == [len(batch) for batch in parts[1]]
    assert set(itertools.chain(*parts[0], *parts[1])) == set(range(COUNT))


def test_the_position_is_that_of_the_loop_and_resumes_exactly(numbers):
    def run(workers, state=None):
        data = podling.data.ShardedDataset(
            numbers, batch_size=16, transform=lambda x: int(noisy(x) * 1e4)
        )
        loader = MpDeviceLoader(DataLoader(data, 16, num_workers=workers), "xla")
        if state:
            data.load_state_dict(state)
        for epoch in range(data.epoch, 2):
            data.set_epoch(epoch)
            for values, _ in data.track(loader):
                assert values.device.type == "xla"
                yield values.tolist(), data.state_dict()

    whole = list(run(workers=2))
    assert len(whole) == 14
    for step, workers in [(0, 0), (6, 0), (8, 3), (13, 0)]:
        assert list(run(workers, whole[step][1])) == whole[step + 1 :]


def test_another_world_size_finishes_the_epoch(numbers):
    seen, state = [], None
    for world, steps in [(4, 3), (2, 4), (3, None)]:
        parts = ranks(numbers, world, batch_size=2, remainder="mask")
        for data in parts:
            if state:
                data.load_state_dict(state)
            for values, _, real in itertools.islice(data.track(DataLoader(data, 2)), steps):
                seen += values[real].tolist()
        state = parts[0].state_dict()
        assert all(data.state_dict() == state for data in parts)
    assert sorted(seen) == list(range(COUNT))
    assert (state["epoch"], state["consumed"]) == (1, "[]")


def test_a_plain_loop_has_a_position_too(numbers):
    data = podling.data.ShardedDataset(numbers)
    samples = iter(data)
    head = [next(samples) for _ in range(10)]
    resumed = copy.deepcopy(data)
    resumed.load_state_dict(data.state_dict())
    assert head + list(resumed) == list(podling.data.ShardedDataset(numbers))


def test_a_position_that_cannot_be_right_is_not_silent(numbers):
    data = podling.data.ShardedDataset(numbers, batch_size=4)
    with pytest.raises(ValueError, match="batch_size is 8, but the dataset's is 4"):
        next(data.track(DataLoader(ChainDataset([data]), 8)))
    next(data.track(DataLoader(data, 4)))
    with pytest.raises(ValueError, match="saved with other seed"):
        podling.data.ShardedDataset(numbers, seed=1).load_state_dict(data.state_dict())
    with pytest.raises(ValueError, match="got version 2"):
        data.load_state_dict({**data.state_dict(), "version": 2})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be a whole number from 1, not 0"),
        ({"rank": 2, "world_size": 2}, "rank 2 is not below world_size 2"),
        ({"rank": 1}, "world_size must be"),
        ({"remainder": "all"}, "remainder must be one of"),
        ({"cache_size": "plenty"}, "expected a size such as"),
        ({"split": "test"}, "has no split 'test', only train"),
    ],
)
def test_bad_arguments_are_named(numbers, options, message):
    with pytest.raises(ValueError, match=message):
        podling.data.ShardedDataset(numbers, **options)
