"""Loops that call neither `track` nor `set_epoch`."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from podling.data import ShardedDataset
from support.shards import pack_numbers
from torch_xla.distributed.parallel_loader import MpDeviceLoader

COUNT = 50
EVERY = list(range(COUNT))

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("numbers")
    return pack_numbers(folder / "source", folder / "pack", COUNT, per_shard=9)


def augment(number):
    draws = torch.randint(10**4, ()).item(), random.randrange(10**4), np.random.randint(10**4)
    return torch.tensor([number, *draws])


class Wrapper(IterableDataset):
    def __init__(self, data):
        self.samples = lambda: data

    def __iter__(self):
        yield from self.samples()


def opened(url, **options):
    return ShardedDataset(url, transform=augment, **options)


def taken(loader, batches=None):
    return [tuple(row) for rows, _ in itertools.islice(loader, batches) for row in rows.tolist()]


def ids(samples):
    return [sample[0] for sample in samples]


LOADERS = {
    "alone": lambda data: DataLoader(data, 4),
    "workers": lambda data: DataLoader(data, 4, num_workers=2),
    "persistent": lambda data: DataLoader(data, 4, num_workers=2, persistent_workers=True),
    "device": lambda data: MpDeviceLoader(DataLoader(data, 4), "xla"),
    "device, workers": lambda data: MpDeviceLoader(DataLoader(data, 4, num_workers=1), "xla"),
}
WRAPPED = {
    "wrapped": lambda data: DataLoader(Wrapper(data), 4),
    "wrapped, workers": lambda data: DataLoader(Wrapper(data), 4, num_workers=2),
    "wrapped, persistent": lambda data: LOADERS["persistent"](Wrapper(data)),
}


@pytest.mark.parametrize("kind", LOADERS | WRAPPED)
def test_each_pass_is_a_new_epoch(numbers, kind):
    loader, named = (LOADERS | WRAPPED)[kind](opened(numbers)), opened(numbers)
    epochs = [taken(loader) for _ in range(2)]
    for epoch, samples in enumerate(epochs):
        named.set_epoch(epoch)
        assert sorted(samples) == sorted(taken(DataLoader(named)))
        assert sorted(ids(samples)) == EVERY
    assert ids(epochs[0]) != ids(epochs[1])
    assert not set(epochs[0]) & set(epochs[1])


@pytest.mark.parametrize("kind", LOADERS)
def test_it_resumes_where_the_loop_was(numbers, kind):
    data, seen, states = opened(numbers), [], []
    loader = LOADERS[kind](data)
    for _ in range(2):
        for batch in loader:
            seen += taken([batch])
            states.append((len(seen), data.state_dict()))
        states.append((len(seen), data.state_dict()))
    for count, state in states:
        resumed = opened(numbers)
        resumed.load_state_dict(state)
        rest = [it for _ in range(resumed.epoch, 2) for it in taken(DataLoader(resumed, 4))]
        assert rest == seen[count:]


@pytest.mark.parametrize("kind", LOADERS)
def test_the_loops_random_numbers_are_its_own(numbers, kind):
    def draws(loop):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        return [(torch.randn(()).item(), random.gauss(), np.random.randn()) for _ in loop]

    assert draws(LOADERS[kind](opened(numbers))) == draws(range(13))


def test_another_thread_never_rewinds_the_generators(numbers):
    random.seed(1)
    stream = [random.random() for _ in range(COUNT)]
    random.seed(1)
    data = ShardedDataset(numbers, transform=lambda _: random.random())
    with ThreadPoolExecutor() as pool:
        assert ids(pool.submit(list, data).result()) == stream


def test_a_look_at_one_batch_costs_nothing(numbers):
    loader = DataLoader(data := opened(numbers), 4)
    look = taken(loader, 1)
    seen = []
    for step, batch in enumerate(loader, 1):
        seen += taken([batch])
        next(iter(loader))
        assert data.state_dict()["consumed"] == f"[[1, {4 * step}]]"
    assert (seen[:4], sorted(ids(seen)), data.epoch) == (look, EVERY, 1)


@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("kind", ["alone", "wrapped, workers"])
def test_passes_that_are_left_early_differ(numbers, world, kind):
    loader = (LOADERS | WRAPPED)[kind](opened(numbers, rank=0, world_size=world))
    passes = [taken(loader, 2) for _ in range(3)]
    assert len(set(itertools.chain(*passes))) == 24
    assert len({frozenset(ids(it)) for it in passes}) == 3


@pytest.mark.parametrize("kind", ["alone", "wrapped, workers"])
def test_ranks_keep_their_shares_when_one_has_looked_ahead(numbers, kind):
    make = (LOADERS | WRAPPED)[kind]
    first, second = (make(opened(numbers, rank=rank, world_size=2)) for rank in range(2))
    taken(first, 3)
    for _ in range(2):
        assert sorted(ids(taken(first) + taken(second))) == EVERY


def test_a_loop_that_takes_as_many_batches_as_there_are(numbers):
    data = opened(numbers, rank=0, world_size=2)
    loader = DataLoader(data, 4, drop_last=True)
    for epoch in range(3):
        taken(loader, len(loader))
        assert data.state_dict()["epoch"] == epoch


def test_an_epoch_may_be_named_after_its_iterator_is_made(numbers):
    data = opened(numbers)
    batches = iter(DataLoader(data, 4))
    data.set_epoch(0)
    assert (len(taken(batches)), data.epoch) == (COUNT, 1)


def test_a_pass_within_a_tracked_one_is_whole_and_moves_nothing(numbers):
    loader = DataLoader(data := opened(numbers), 25)
    for step, _ in enumerate(data.track(loader), 1):
        assert sorted(ids(taken(loader))) == EVERY
        assert data.state_dict()["consumed"] == f"[[1, {25 * step}]]"
    assert data.epoch == 1


def in_a_thread(data):
    return iter(MpDeviceLoader((batch for batch in DataLoader(data, 4)), "xla"))


def in_a_thread_later(data):
    return MpDeviceLoader(Wrapper(DataLoader(data, 4)), "xla")


@pytest.mark.parametrize("make", [*WRAPPED.values(), in_a_thread, in_a_thread_later])
def test_a_position_that_is_unknown_is_refused_until_it_is_tracked(numbers, make):
    data = ShardedDataset(numbers, batch_size=4, transform=lambda it: torch.tensor([it]))
    taken(make(data), 3)
    with pytest.raises(RuntimeError, match=r"cannot tell how far your loop is.*track\(loader\)"):
        data.state_dict()
    data.set_epoch(7)
    seen = taken(data.track(make(data)), 3)
    resumed = opened(numbers)
    resumed.load_state_dict(data.state_dict())
    assert sorted(ids(seen + taken(DataLoader(resumed)))) == EVERY


def test_other_positions_that_would_be_wrong(numbers):
    def refuses(reason):
        return pytest.raises(RuntimeError, match=reason)

    data = opened(numbers)
    taken(DataLoader(data, 4, num_workers=1, in_order=False), 2)
    with refuses("in any order"):
        data.state_dict()

    loader = DataLoader(data := opened(numbers, rank=0, world_size=2), 4)
    taken(loader, 2), taken(loader, 2)
    with refuses("left early"):
        data.state_dict()

    loader = DataLoader(data := opened(numbers), 4)
    outer = iter(loader)
    taken(outer, 2), taken(loader)
    with refuses("interrupted"):
        data.state_dict()
    next(outer)
    assert data.state_dict()["consumed"] == "[[1, 12]]"
