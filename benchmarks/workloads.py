"""The models that are timed, with weights and batches that no torch version can change."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from resnet import resnet20

CLASSES = 10


@dataclass(frozen=True)
class Workload:
    layers: Callable[[], nn.Module]
    optimizer: Callable[..., torch.optim.Optimizer]
    example_shape: tuple[int, ...]
    batch_size: int
    steps_per_round: int
    # Where ops are too small to split, PyTorch's threads only wait for each other. On a busy
    # machine that slows the CPU many times over, which would flatter the other backends.
    single_threaded: bool = False

    def model(self, dtype: torch.dtype) -> nn.Module:
        # NumPy promises that RandomState's stream never changes; PyTorch makes no such promise.
        random = np.random.RandomState(0)
        model = self.layers().to(dtype)
        for name, parameter in model.named_parameters():
            values = random.standard_normal(tuple(parameter.shape))
            if parameter.dim() > 1:
                values /= math.sqrt(math.prod(parameter.shape[1:]))
            else:
                values = 0.02 * values + (1 if name.endswith("weight") else 0)
            parameter.detach().copy_(torch.from_numpy(values))
        return model

    def batches(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
        random = np.random.RandomState(1)
        return [
            (
                torch.from_numpy(random.randn(self.batch_size, *self.example_shape)).to(dtype),
                torch.from_numpy(random.randint(CLASSES, size=self.batch_size)),
            )
            for _ in range(8)
        ]


def transformer() -> nn.Module:
    """So narrow that the arithmetic is free and only the cost of each op call counts."""
    layer = nn.TransformerEncoderLayer(8, 2, dim_feedforward=32, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, num_layers=12, enable_nested_tensor=False)
    return nn.Sequential(encoder, nn.Flatten(), nn.Linear(4 * 8, CLASSES))


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, CLASSES)
    )


ADAMW = functools.partial(torch.optim.AdamW, lr=1e-3)
SGD = functools.partial(torch.optim.SGD, lr=1e-2, momentum=0.9)

WORKLOADS = {
    "transformer": Workload(
        transformer, ADAMW, (4, 8), batch_size=2, steps_per_round=20, single_threaded=True
    ),
    "mlp": Workload(mlp, SGD, (784,), batch_size=128, steps_per_round=50),
    "resnet": Workload(resnet20, SGD, (3, 32, 32), batch_size=32, steps_per_round=3),
}
