"""A box of changing size, as in CutMix or Cutout, is written under a mask."""

import random

import pytest
import torch

import torch_xla
from support.parity import assert_parity, compiled_modules, compiles

# Top, bottom, left and right. The later ones are thin, empty, or reach the edges.
BOXES = [(1, 4, 2, 5), (2, 7, 1, 3), (0, 1, 3, 6), (3, 3, 1, 4), (5, 8, 8, 9), (0, 7, 0, 8)]


def cutmix(x, y, box):
    x[box] = y.flip(0)[box]


def cutout(x, y, box):
    x[box] = 0.5


def filled(x, y, box):
    x[box].fill_(2)


def zeroed(x, y, box):
    x[box].zero_()


def one_image(x, y, box):
    x[1][box] = y[0][box]


def coloured(x, y, box):
    x[box] = y.detach()[0, :, :1, :1].clone()


@pytest.mark.parametrize(
    ("channels", "write"), list(enumerate([cutmix, cutout, filled, zeroed, one_image, coloured], 1))
)
def test_a_box_that_changes_compiles_twice_with_its_gradients(channels, write):
    def augmented(x, y):
        result = x * 2
        write(result, y, (..., slice(top, bottom), slice(left, right)))
        return result

    torch.manual_seed(0)
    x, y = (torch.randn(2, channels, 8, 9, requires_grad=True) for _ in range(2))
    torch_xla.sync()
    before = compiles()
    for top, bottom, left, right in BOXES:  # noqa: B007
        assert_parity(augmented, x, y)
    assert compiles() - before == 2


def test_boxes_that_never_change_stay_slices():
    def framed(x, column):
        x[:, :2, 1:4] = 0
        x[:, 3:, 2:7] = x.flip(0)[:, 3:, 2:7]
        x[:, 2, column : column + 2] = 1
        return x

    with compiled_modules() as modules:
        for column in range(4):
            assert_parity(framed, torch.arange(2 * 7 * 11.0).view(2, 7, 11), column)
    assert len(modules) == 2
    assert not any("iota" in it for it in modules)


def test_the_gradient_of_the_source_itself_and_second_derivatives():
    def derivatives(x, y, size):
        mixed, patch = x.sin(), y[1:size, 2 : size + 2]
        mixed[1:size, 2 : size + 2] = patch
        first = torch.autograd.grad(mixed.pow(3).sum(), (x, patch, y), create_graph=True)
        return [it.square() for it in first]

    torch.manual_seed(0)
    x, y = (torch.randn(6, 13, requires_grad=True) for _ in range(2))
    for size in (3, 4):
        assert_parity(derivatives, x, y, size)


def test_a_leaf_still_refuses_the_write():
    leaf = torch.zeros(5, 17).to("xla")
    for size in (2, 3):
        leaf[:size, :size] = 1
        torch_xla.sync()
    with pytest.raises(RuntimeError, match="leaf Variable that requires grad"):
        leaf.requires_grad_()[:4, :4] = 1


def test_boxes_in_any_layout_from_any_source():
    def written(x, y):
        for target, source in boxes:
            x.permute(1, 0, 2)[target] = y[source]
        return x

    def box(choose):
        sizes = [choose.randint(1, 3) for _ in range(3)]
        starts = [[choose.randint(0, 2) for _ in range(3)] for _ in range(2)]
        steps = [choose.choice([1, 1, 2]) for _ in range(2)]
        return [
            tuple(slice(at, at + step * size, step) for at, size in zip(its, sizes, strict=True))
            for its, step in zip(starts, steps, strict=True)
        ]

    choose = random.Random(0)
    x, y = torch.zeros(8, 8, 10), torch.arange(12**3).view(12, 12, 12).transpose(0, 2)
    for _ in range(3):
        boxes = [box(choose) for _ in range(8)]
        assert_parity(written, x, y)
