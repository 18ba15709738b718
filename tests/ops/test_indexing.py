"""Indexing and ranges, in what OpInfo leaves out: mixed subscripts, masks, reads and recompiles."""

import random

import pytest
import torch
import torch.nn.functional as F

import torch_xla
from support.parity import assert_parity, compiled_modules, no_fallback


def floats(*shape, grad=False):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


def random_subscripts(rng, shape):
    """Slices, new axes and index tensors that broadcast together and select no element twice."""
    subscripts = []
    for size in shape:
        index = torch.tensor([i - size * rng.randrange(2) for i in rng.sample(range(size), 2)])
        subscripts += rng.choice(
            [[slice(None)], [slice(1, None)], [index], [index[:, None]], [None, index], [-1]]
        )
    return subscripts


@pytest.mark.parametrize("seed", range(4))
def test_random_subscripts_read_and_write(seed):
    rng = random.Random(seed)
    shape = (3, 4, 2, 5)

    cases = [random_subscripts(rng, shape) for _ in range(5)]

    def read_and_write(x):
        results = []
        for case in cases:
            subscripts = tuple(s.to(x.device) if torch.is_tensor(s) else s for s in case)
            written = x.clone()
            written[subscripts] = x[subscripts] * 2
            results += [x[subscripts], written]
        return results

    assert_parity(read_and_write, floats(*shape, grad=True))


def test_indices_may_stay_on_the_cpu():
    rows, mask = torch.tensor([2, 0]), torch.tensor([True, False, True, True])

    def use(x):
        x[:, mask] = 3.0
        x[rows] += 1
        return x[rows], x[:, mask], x[[0, 1], [3, 2]]

    assert_parity(use, floats(3, 4))


def write_through_masks(x, row):
    x = x.clone()
    x[x > 1] = 0.5
    x[x[:, :, 0] > 0] = row
    x[:, x[0] < 0] = row[:2, None]
    x.index_put_((x < 0,), row[0], accumulate=True)
    return x


def test_writing_through_a_mask_reads_nothing():
    x, row = floats(2, 3, 4), floats(4)
    assert_parity(write_through_masks, x, row)
    x, row = x.to("xla"), row.to("xla")
    with compiled_modules() as modules:
        write_through_masks(x, row)
    assert not modules


def test_writing_one_value_per_selected_element_reads_nothing():
    def merge(text, images, mask):
        merged = text.clone()
        merged[mask] = images
        return merged, text.masked_scatter(mask[..., None], images)

    inputs = floats(2, 3, 4, grad=True), floats(3, 4, grad=True), torch.arange(6).view(2, 3) % 2 > 0
    assert_parity(merge, *inputs)
    inputs = [x.detach().to("xla") for x in inputs]
    with compiled_modules() as modules:
        merge(*inputs)
    assert not modules


def test_results_sized_by_values():
    def select(x, labels):
        mixed = x.clone()
        mixed[x[:, 0] > 0, labels[:1]] = 7.0
        return (
            mixed,
            x[x > 0],
            x[:, x[0] > 9],
            x.masked_select(x[0] > 0),
            torch.where(x > 0),
            x.nonzero().stride(),
            x.repeat_interleave(labels, dim=1),
            F.one_hot(labels),
            labels.bincount(),
            labels.bincount(x[0].detach(), minlength=7),
        )

    assert_parity(select, floats(3, 4, grad=True), torch.tensor([2, 0, 3, 2]))


@pytest.mark.parametrize("by_frequency", [False, True])
def test_embedding_gradient_with_padding_and_repeats(by_frequency):
    def embed(weight, ids):
        return F.embedding(ids, weight, padding_idx=-2, scale_grad_by_freq=by_frequency)

    assert_parity(embed, floats(5, 3, grad=True), torch.tensor([[0, 3, 0], [4, 0, 3]]).int())


def test_bfloat16_rows_accumulate_in_float32():
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device="xla", requires_grad=True)
    with no_fallback():
        F.embedding(torch.zeros(1024, dtype=torch.int64, device="xla"), weight).sum().backward()
    assert weight.grad.flatten().tolist() == [1024, 0]


def test_moving_ranges_and_fill_values_compile_once():
    def make(step, device):
        x = torch.zeros(4, device=device)
        x[torch.arange(4, device=device) > step] = step + 0.5
        return (
            torch.arange(step, step + 3, device=device),
            torch.arange(step - 2.5, step + 0.4, 0.5, device=device),
            torch.linspace(step, 2 * step, 5, device=device),
            torch.full((2,), step, device=device),
            torch.full_like(x, step / 3),
            torch.scalar_tensor(step, device=device),
            x.index_fill(0, torch.arange(2, device=device), step),
        )

    with no_fallback(), compiled_modules() as modules:
        for step in range(6):
            actual = make(step, "xla")
            torch_xla.sync()
            torch.testing.assert_close([x.cpu() for x in actual], list(make(step, "cpu")))
    assert len(modules) == 1
    assert "f64" not in modules[0]


@pytest.mark.parametrize(
    ("ends", "dtype"),
    [
        ((-1000, 1000, 0.1), torch.float32),
        ((2**60, 2**60 + 7, 3), torch.int64),
        ((250, 260), torch.uint8),
        ((5, -5, -2), torch.int32),
        ((0, 600), torch.bfloat16),
        ((3, 3), torch.float64),
    ],
)
def test_arange_is_exact(ends, dtype):
    assert_parity(lambda x: torch.arange(*ends, dtype=dtype, device=x.device), floats(1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_linspace_meets_whole_numbers(dtype):
    def spaced(x):
        return [torch.linspace(0, n, n + 1, dtype=dtype, device=x.device).long() for n in (41, 49)]

    assert_parity(spaced, floats(1))
