"""torchvision's Faster R-CNN, as its tutorial trains and runs it."""

import pytest
import torch
from torch import nn

import torch_xla
from support.parity import compiled_modules, no_fallback

pytestmark = pytest.mark.long


def detector(device):
    from torchvision.models.detection import FasterRCNN
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.models.detection.rpn import AnchorGenerator

    torch.manual_seed(0)
    stages = [nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Conv2d(8, 8, 3, 2, 1), nn.ReLU()]
    # With fewer channels, ReLU leaves equal scores, whose order no device promises.
    backbone = BackboneWithFPN(nn.Sequential(*stages), {"1": "0", "3": "1"}, [8, 8], 24)
    model = FasterRCNN(
        backbone,
        num_classes=3,
        min_size=192,
        max_size=256,
        rpn_anchor_generator=AnchorGenerator(((32,), (96,), (192,)), ((0.5, 1.0, 2.0),) * 3),
        rpn_post_nms_top_n_train=200,
        rpn_post_nms_top_n_test=100,
        box_batch_size_per_image=64,
    )
    return model.to(device, torch.float64)


def batch(step, device):
    """Two images, with one to four objects each."""
    generator = torch.Generator().manual_seed(step)
    images, targets = [], []
    for count in torch.randint(1, 5, (2,), generator=generator).tolist():
        corners, sides = torch.rand(2, count, 2, generator=generator, dtype=torch.float64)
        boxes = torch.cat([30 * corners, 30 * corners + 16 + 50 * sides], 1)
        labels = torch.randint(1, 3, (count,), generator=generator)
        images.append(torch.rand(3, 96, 128, generator=generator, dtype=torch.float64).to(device))
        targets.append({"boxes": boxes.to(device), "labels": labels.to(device)})
    return images, targets


def training(device):
    model = detector(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.005, momentum=0.9, weight_decay=0.0005)
    for step in range(100):
        losses = model(*batch(step, device))
        total = sum(losses.values())
        assert total.isfinite().item()
        optimizer.zero_grad()
        total.backward()
        optimizer.step()
        yield {name: it.item() for name, it in losses.items()}


def inference(device):
    model = detector(device).eval()
    for step in range(100):
        with torch.no_grad():
            found = model(batch(step, device)[0])
        yield [{name: it.cpu() for name, it in each.items()} for each in found]


def holds_weights(module):
    return "stablehlo.convolution" in module or "1024x1024x" in module  # the box head's


@pytest.mark.parametrize(("loop", "warm_up"), [(training, 5), (inference, 1)])
def test_backbone_and_heads_stop_compiling(monkeypatch, loop, warm_up):
    # The device has a generator of its own, so both runs sample their boxes on the CPU.
    randperm = torch.randperm
    monkeypatch.setattr(torch, "randperm", lambda count, device: randperm(count).to(device))
    torch_xla.sync()
    reference, steps = loop("cpu"), loop("xla")
    expected = [next(reference) for _ in range(warm_up + 3)]
    with no_fallback():
        actual = [next(steps) for _ in range(warm_up)]
        with compiled_modules() as modules:
            actual += [next(steps) for _ in range(3)]
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6)  # one loss is float32
    assert not any(map(holds_weights, modules))
