"""Order and search, on what OpInfo's samples lack: ties, NaN, infinities and long sequences."""

import math

import pytest
import torch

from support.parity import assert_parity


def awkward(*shape):
    pool = torch.tensor([0.0, -0.0, 1, 1, -2, 3, math.inf, -math.inf, math.nan, -math.nan])
    return pool[torch.randint(len(pool), shape, generator=torch.Generator().manual_seed(0))]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nan_is_largest_and_ties_keep_their_order(dtype):
    def order(x):
        return (
            x.sort(stable=True),
            x.sort(stable=True, dim=0, descending=True),
            x.topk(4).values,
            x.topk(7, largest=False).values,
            x.topk(3, dim=0).values,
            x.kthvalue(7).values,
            x.median(1),
            x.nanmedian(1),
            x.nanmedian(),
            x.cummax(1),
            x.cummin(0),
        )

    assert_parity(order, awkward(12, 9).to(dtype))


def test_mode_is_the_smallest_of_the_most_frequent():
    assert_parity(torch.mode, torch.tensor([[3, 1, 3, 1, 2], [5, 4, 3, 2, 1], [7, 0, 7, 7, 0]]))


def test_search_among_ties_and_nan():
    def search(sequence, values):
        return [
            torch.searchsorted(sequence, values),
            torch.searchsorted(sequence, values, right=True),
            torch.bucketize(values, sequence[0]),
            torch.bucketize(values.nan_to_num(0, 9, -9).long(), sequence[1], right=True),
            torch.searchsorted(sequence[2], 1),
        ]

    assert_parity(search, awkward(3, 21).sort().values, awkward(3, 10))


@pytest.mark.parametrize("count", [0, 5, 200])
def test_isin_for_small_and_large_sets(count):
    def among(x, candidates):
        return (
            torch.isin(x, candidates),
            torch.isin(torch.arange(-90, 90, device=x.device), candidates, invert=True),
            torch.isin(x, 3),
            torch.isin(3, x),
        )

    assert_parity(among, awkward(10, 10), awkward(count) * (torch.arange(count) % 7))


@pytest.mark.parametrize("bins", [41, 47, 60])
def test_whole_numbers_fall_into_their_own_bins(bins):
    assert_parity(lambda x: x.histc(bins, 0, bins), torch.arange(float(bins)))


def test_unique_elements_and_rows():
    def distinct(x):
        everything = {"return_inverse": True, "return_counts": True}
        return (
            x.unique(**everything),
            x.unique(dim=1, **everything),
            x.unique_consecutive(**everything),
            x.unique_consecutive(dim=1, **everything),
            torch.equal(x, x.flip(0)),
            torch.equal(x, x.float()),
        )

    assert_parity(distinct, torch.tensor([[2, 1, 1, 2, 1, 0], [5, 7, 7, 5, 3, 9]]))
