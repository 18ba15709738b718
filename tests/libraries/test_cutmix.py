"""CutMix, as timm and torchvision write it, in a training loop."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_xla
from support.parity import compiles, no_fallback

pytestmark = pytest.mark.long


def timm_mixup(**arguments):
    from timm.data import Mixup

    return Mixup(num_classes=10, **arguments)


def torchvision_cutmix():
    from torchvision.transforms import v2

    return v2.CutMix(num_classes=10)


def train(device, mix, size):
    torch.manual_seed(0)
    np.random.seed(0)
    layers = [nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(4, 10)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    losses = []
    for _ in range(40):
        images, labels = torch.randn(4, 3, size, size), torch.randint(10, (4,))
        images, targets = mix(images.to(device), labels.to(device))
        loss = F.cross_entropy(model(images), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize(
    ("make_mix", "size", "most"),
    [
        (lambda: timm_mixup(mixup_alpha=0, cutmix_alpha=1), 32, 3),
        (lambda: timm_mixup(mixup_alpha=0.8, cutmix_alpha=1), 48, 4),
        (torchvision_cutmix, 40, 3),
    ],
    ids=["timm", "timm_with_mixup", "torchvision"],
)
def test_cutmix_stops_compiling(make_mix, size, most):
    torch_xla.sync()
    before = compiles()
    with no_fallback():
        losses = train("xla", make_mix(), size)
    assert compiles() - before <= most
    assert losses == pytest.approx(train("cpu", make_mix(), size), abs=1e-5)


def test_random_erasing_stops_compiling():
    from torchvision.transforms import v2

    images, erase = torch.rand(4, 3, 28, 28), v2.RandomErasing(p=1, value=(0.1, 0.2, 0.3))
    torch_xla.sync()
    before = compiles()
    for seed in range(10):
        torch.manual_seed(seed)
        erased = erase(images.to("xla")).cpu()
        torch.manual_seed(seed)
        assert torch.equal(erased, erase(images))
    assert compiles() - before == 2
