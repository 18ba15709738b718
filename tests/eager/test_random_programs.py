"""Random programs of views, in-place writes and cuts, run on the CPU and the device in step."""

import contextlib
import copy
import math
import random

import pytest
import torch

import torch_xla
from support.parity import compiled_modules, no_fallback

PROGRAMS = 16
STATEMENTS = 30
MOVING_PROGRAMS = 8
MOVING_STEPS = 24
SHAPES = [(24,), (4, 6), (2, 3, 4), (2, 3, 2, 2), (3, 1, 4), (5, 5), ()]

# Each of the following picks its arguments by looking at a CPU tensor, and returns a function of
# a tensor on either device.


def any_dim(rng, x):
    return rng.randrange(max(x.dim(), 1))


def permute(rng, x):
    order = rng.sample(range(x.dim()), x.dim())
    return lambda t: t.permute(order)


def sliced(rng, x):
    starts = [rng.randint(0, size // 2) for size in x.shape]
    cuts = [
        slice(start, rng.randint(min(start + 1, size), size), rng.choice([1, 1, 2, 3]))
        if rng.random() < 0.6
        else slice(None)
        for start, size in zip(starts, x.shape, strict=True)
    ]
    return lambda t: t[tuple(cuts)]


def select(rng, x):
    dim, index = any_dim(rng, x), rng.choice([0, 1, -1])
    return lambda t: t.select(dim, index)


def reshape(rng, x):
    first = rng.choice([n for n in range(1, 25) if x.numel() % n == 0])
    method = rng.choice(["view", "reshape"])
    shape = rng.choice([(first, -1), (-1, first), (-1,), (first, 1, -1)])
    return lambda t: getattr(t, method)(shape)


def expand(rng, x):
    dim = any_dim(rng, x)
    shape = (*x.shape[:dim], 2, *x.shape[dim:])
    return lambda t: t.unsqueeze(dim).expand(shape)


def diagonal(rng, x):
    offset = rng.randint(-1, 1)
    return lambda t: t.diagonal(offset, 0, -1)


def unfold(rng, x):
    window = any_dim(rng, x), rng.randint(1, 3), rng.randint(1, 3)
    return lambda t: t.unfold(*window)


def as_strided(rng, x):
    rank = rng.randint(1, 3)
    sizes = [rng.randint(1, 3) for _ in range(rank)]
    strides = [rng.randint(0, 7) for _ in range(rank)]
    offset = rng.randint(0, 5)
    return lambda t: t.as_strided(sizes, strides, offset)


def computed(rng, x):
    return rng.choice(
        [
            torch.clone,
            torch.zeros_like,
            torch.Tensor.contiguous,
            copy.copy,
            copy.deepcopy,
            lambda t: t + 1,
            lambda t: t.data,
            lambda t: t.to(t.dtype, copy=True),
            lambda t: t.contiguous(memory_format=torch.channels_last),
        ]
    )


def restrided(rng, x):
    dim = any_dim(rng, x)
    return rng.choice(
        [
            lambda t: t.transpose_(0, dim),
            lambda t: t.unsqueeze_(dim),
            lambda t: t.squeeze_(),
            lambda t: t.new_empty(0).set_(t),
        ]
    )


def as_other_dtype(rng, x):
    dtype = rng.choice([torch.int8, torch.int16, torch.int32, torch.int64])
    return lambda t: t.view(dtype)


def complex_view(rng, x):
    return rng.choice(
        [torch.conj, torch.real, torch.imag, torch.view_as_real, torch.view_as_complex]
    )


def repeats_elements(x):
    numbers = torch.arange(x.untyped_storage().nbytes() // x.itemsize)
    return len(numbers.as_strided(x.shape, x.stride(), x.storage_offset()).unique()) < x.numel()


def write(rng, x):
    number = rng.randint(-9, 9)
    shape = x.shape[rng.randint(0, x.dim()) :]
    source = torch.arange(math.prod(shape)).view(shape).to(x.dtype) + number
    if repeats_elements(x) and 0 not in x.stride():
        # The CPU does not notice this overlap, and its other results depend on the order of writes.
        return lambda t: t.fill_(number)
    return rng.choice(
        [
            lambda t: t.fill_(number),
            lambda t: t.add_(number),
            lambda t: t.neg_(),
            lambda t: t.copy_(source),
            lambda t: t.copy_(source.to(t.device)),
            lambda t: t.sub_(source.to(t.device)),
            lambda t: t.add_(t),
            lambda t: torch.add(t.clone(), source.to(t.device), out=t),
        ]
    )


STATEMENT_KINDS = [permute, sliced, sliced, select, reshape, expand, diagonal, unfold, as_strided]
STATEMENT_KINDS += [computed, computed, restrided, *[write] * 8]
EXTRA_KINDS = {
    torch.float32: [],
    torch.int32: [as_other_dtype] * 3,
    torch.complex64: [complex_view] * 4,
}


def describe(x):
    return x.dtype, x.shape, x.stride(), x.storage_offset(), x.is_conj(), x.is_neg()


def run_program(seed):
    rng = random.Random(seed)
    dtype = rng.choice(list(EXTRA_KINDS))
    pairs = []
    for shape in rng.sample(SHAPES, 2):
        start = torch.arange(math.prod(shape)).view(shape) * (1 + 2j if dtype.is_complex else 1)
        pairs.append((start.to(dtype), start.to("xla", dtype)))

    for _ in range(STATEMENTS):
        # Recent tensors are likelier, which makes long chains of views.
        host, device = pairs[max(rng.randrange(len(pairs)) for _ in range(2))]
        kind = rng.choice(STATEMENT_KINDS + EXTRA_KINDS[dtype])
        statement = kind(rng, host)
        try:
            expected = statement(host)
        except (RuntimeError, IndexError, TypeError) as error:
            with pytest.raises(type(error)):
                statement(device)
            continue
        actual = statement(device)
        assert describe(actual) == describe(expected), f"{kind.__name__} of {describe(host)}"
        assert (actual is device) == (expected is host)
        if expected is not host:
            pairs.append((expected, actual))
        if rng.random() < 0.05:
            torch_xla.sync()
        if rng.random() < 0.05:
            assert device.tolist() == host.tolist()

    # A small view that is only downloaded is cut out on the host; a clone is read on the device.
    clones = [device.clone() for _, device in pairs]
    torch_xla.sync()
    for (host, device), clone in zip(pairs, clones, strict=True):
        assert device.tolist() == clone.tolist() == host.tolist(), describe(host)


@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program_agrees_with_the_cpu(seed):
    with no_fallback():
        run_program(seed)


def run_moving_program(seed):
    """The same few views are read and written at every step, at offsets that may move."""
    rng = random.Random(seed)
    dtype = rng.choice(list(EXTRA_KINDS))
    start = torch.arange(120).view(rng.choice([(120,), (10, 12), (4, 5, 6), (2, 1, 6, 10)]))
    start = permute(rng, start)(start * (1 + 2j if dtype.is_complex else 1))
    host, device = start.to(dtype), start.to("xla", dtype)

    sites = []
    while len(sites) < 4:
        view = host
        for kind in rng.choices([permute, sliced, sliced, select, reshape, diagonal, unfold], k=3):
            with contextlib.suppress(RuntimeError, IndexError):
                view = kind(rng, view)(view)
        if view.numel() and view.untyped_storage().data_ptr() == host.data_ptr():
            reach = sum((n - 1) * gap for n, gap in zip(view.shape, view.stride(), strict=True))
            # Offsets stay, follow one of the storage's dimensions, or fall anywhere.
            unit = rng.choice([120, 1, *host.stride()])
            offsets = range(view.storage_offset() % unit, 120 - reach, unit)
            sites.append((view.shape, view.stride(), offsets, write(rng, view)))

    with compiled_modules() as modules:
        for _ in range(MOVING_STEPS):
            reads = []
            for shape, strides, offsets, statement in sites:
                offset = rng.choice(offsets)
                views = [x.as_strided(shape, strides, offset) for x in (host, device)]
                reads.append([statement(view).clone() for view in views])
            torch_xla.sync()
            for expected, actual in [*reads, (host, device)]:
                assert actual.tolist() == expected.tolist()
    # Each site may cost a program when it first moves, and one when it leaves the dimensions.
    assert len(modules) <= 1 + 2 * len(sites)


@pytest.mark.parametrize("seed", range(MOVING_PROGRAMS))
def test_program_with_moving_offsets_agrees_with_the_cpu(seed):
    with no_fallback():
        run_moving_program(seed)
