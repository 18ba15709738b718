"""The small networks that torchvision lacks."""

import torch
from torch import nn


def convnet(channels: int, classes: int) -> nn.Module:
    """For digits of 28 x 28 pixels."""
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.AdaptiveMaxPool2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, classes)),
    )


def conv_norm(in_channels: int, out_channels: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, kernel, stride, padding=kernel // 2, bias=False),
        nn.BatchNorm2d(out_channels),
    )


class ResidualBlock(nn.Module):
    """Two 3 x 3 convolutions around a shortcut, which is a projection where the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int = 1) -> None:
        super().__init__()
        self.first = conv_norm(in_channels, out_channels, 3, stride)
        self.second = conv_norm(out_channels, out_channels, 3)
        same_shape = stride == 1 and in_channels == out_channels
        self.shortcut = (
            nn.Identity() if same_shape else conv_norm(in_channels, out_channels, 1, stride)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.second(torch.relu(self.first(x))) + self.shortcut(x))


def resnet20(in_channels: int = 3, classes: int = 10) -> nn.Sequential:
    """The ResNet of He et al. (2015), section 4.2, for images of about 32 x 32 pixels."""
    layers: list[nn.Module] = [conv_norm(in_channels, 16, 3), nn.ReLU()]
    for before, width, stride in [(16, 16, 1), (16, 32, 2), (32, 64, 2)]:
        layers += [
            ResidualBlock(before, width, stride),
            ResidualBlock(width, width),
            ResidualBlock(width, width),
        ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, classes))
