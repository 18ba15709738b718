"""torchvision's nms and roi_align, against its CPU kernels."""

import pytest
import torch

import torch_xla
from support.parity import assert_parity, compiles, no_host_read


@pytest.fixture(scope="module")
def ops():
    return pytest.importorskip("torchvision.ops")


def boxes_of(count, extent, largest, dtype=torch.float32):
    corner = torch.rand(count, 2, dtype=dtype) * extent - 3
    return torch.cat([corner, corner + torch.rand(count, 2, dtype=dtype) * largest], 1)


def rois_of(count, images, *arguments):
    boxes = boxes_of(count, *arguments)
    return torch.cat([torch.randint(images, (count, 1)).to(boxes), boxes], 1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_nms_over_several_blocks_with_tied_scores(ops):
    scores = torch.randint(50, (700,)).float()
    scores[:3] = torch.tensor([-torch.inf, torch.inf, torch.nan])
    assert_parity(lambda *it: ops.nms(*it, 0.3), boxes_of(700, 100, 40), scores)


def test_nms_follows_a_chain_and_compares_as_the_cpu_does(ops):
    # Neighbours share exactly 3/10, which in float32 is more than 0.3.
    left = torch.arange(40.0) * 7
    boxes = torch.stack([left, left * 0, left + 13, left * 0 + 1], 1)
    assert len(ops.nms(boxes, -left, 0.3)) == 20
    assert_parity(lambda *it: ops.nms(*it, 0.3), boxes, -left)


@pytest.mark.long
@pytest.mark.parametrize("count", [0, 1, 64, 5000])
def test_batched_nms(ops, count):
    scores = torch.randperm(count).float()  # the CPU's last sort is not stable
    inputs = boxes_of(count, 800, 300).round(), scores, torch.randint(5, (count,))
    assert_parity(lambda *it: ops.batched_nms(*it, 0.7), *inputs)


@pytest.mark.parametrize(
    ("ratio", "aligned"),
    [(-1, False), *(pytest.param(*it, marks=pytest.mark.long) for it in [(2, False), (-1, True)])],
)
def test_roi_align(ops, ratio, aligned):
    rois = rois_of(9, 2, 24, 30)
    rois[:3, 1:] = torch.tensor([[0, 0, 12, 18], [4, 4, 4, 4], [9, 9, 2, 3]])
    features = torch.randn(2, 3, 10, 12, requires_grad=True)
    assert_parity(lambda *it: ops.roi_align(*it, (3, 2), 0.5, ratio, aligned), features, rois)


@pytest.mark.long
@pytest.mark.parametrize(("count", "ratio"), [(0, 2), (1, 2), (128, 2), (120, -1)])
def test_roi_align_in_chunks(ops, count, ratio):
    features = torch.randn(2, 256, 25, 38, dtype=torch.float64, requires_grad=True)
    rois = rois_of(count, 2, 800, 500, torch.float64)
    assert_parity(lambda *it: ops.roi_align(*it, 7, 1 / 32, ratio), features, rois)


@pytest.mark.long
def test_multi_scale_roi_align(ops):
    pool = ops.MultiScaleRoIAlign(["fine", "coarse"], 3, 2, canonical_scale=24, canonical_level=2)
    features = {"fine": torch.randn(2, 4, 32, 32), "coarse": torch.randn(2, 4, 16, 16)}
    for level in features.values():
        level.requires_grad_()
    boxes = [boxes_of(12, 40, 50), boxes_of(7, 40, 50)]
    assert_parity(lambda *it: pool(*it, [(64, 64)] * 2), features, boxes)


@pytest.mark.long
@pytest.mark.parametrize("is_selected", [False, True])
def test_the_number_of_rois_is_no_part_of_the_program(ops, is_selected):
    features, rois = torch.randn(2, 3, 10, 12), rois_of(40, 2, 12, 9)
    rois[30:] = torch.tensor([7, torch.nan, 0, torch.inf, 1e30])
    on_device = features.to("xla")
    for count in (5, 30, 2, 17):
        if count == 30:
            before = compiles()
        given = (
            rois.to("xla")[(torch.arange(40) < count).to("xla")]
            if is_selected
            else rois[:count].to("xla")
        )
        with no_host_read():
            pooled = ops.roi_align(on_device, given, 2)
        torch.testing.assert_close(pooled.cpu(), ops.roi_align(features, rois[:count], 2))
    assert compiles() == before


@pytest.mark.long
def test_selected_boxes_are_suppressed_and_pooled_without_a_compile(ops):
    def step(features, boxes, scores, least):
        chosen = scores > least
        kept = ops.nms(boxes[chosen], scores[chosen], 0.5)
        rois = torch.cat([boxes[:, :1] * 0, boxes], 1)[chosen][kept]
        return kept, ops.roi_align(features, rois, 2).square().sum(0)

    inputs = torch.randn(1, 3, 20, 20, requires_grad=True), boxes_of(300, 20, 12), torch.rand(300)
    counts = []
    for least in 0.1, 0.5, 0.3, 0.8, 0.0:
        assert_parity(step, *(it.double() for it in inputs), least)
        counts.append(compiles())
    assert counts[-1] == counts[1]


@pytest.mark.long
def test_bad_boxes_raise(ops):
    features = torch.randn(2, 3, 10, 12).to("xla")
    with pytest.raises(RuntimeError, match=r"\[N, 4\]"):
        ops.nms(features[0, 0, :, :3], features[0, 0, :, 0], 0.5)
    with pytest.raises(RuntimeError, match="same device"):
        ops.roi_align(features, torch.zeros(1, 5), 2)
    for roi, message in ([2, 0, 0, 1, 1], "out of"), ([0, 0, 0, 1e9, 1e9], "too large"):
        with pytest.raises(RuntimeError, match=message):
            ops.roi_align(features, torch.tensor([roi]).float().to("xla"), 2).cpu()
        torch_xla.sync(wait=True)
