"""A write whose values come from other places of the same tensor."""

import pytest
import torch

from support.parity import compiled_modules, no_fallback


def shift(x, start):
    x[start : start + 6] = x[:6].clone()


def mirror(x, start):
    x[start : start + 6] = x[start : start + 6].flip(0)


def spread(x, start):
    x[start : start + 6] -= x[start].clone()


def add(x, start):
    x[start] += 1


def written(write, device, start, shape):
    x = torch.arange(128.0).view(8, 16).to(device) + 1
    write(x, start)
    x = x.view(shape).clone()
    return x.cpu()


@pytest.mark.parametrize("write", [shift, mirror, spread])
def test_it_reads_what_was_there_before(write):
    for start, shape in ((1, (1, 8, 16)), (2, (1, 8, 16)), (1, (128,))):  # the second has moved
        with no_fallback():
            actual = written(write, "xla", start, shape)
        assert torch.equal(actual, written(write, "cpu", start, shape))


def test_a_column_is_scattered_into_itself():
    x, y = torch.arange(33.0).view(33, 1), torch.arange(33.0).view(33, 1).to("xla")
    actual, expected = (it.slice_scatter(it[:21] * 2, 0, 6, 27).cpu() for it in (y, x))
    assert torch.equal(actual, expected)


def test_a_write_to_the_place_that_it_reads_copies_nothing():
    with compiled_modules() as modules:
        for start in (1, 2):
            assert torch.equal(written(add, "xla", start, -1), written(add, "cpu", start, -1))
    assert len(modules) == 2
    assert not any("xi1>" in it for it in modules)
