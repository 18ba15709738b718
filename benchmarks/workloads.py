"""What is timed, with weights and batches that no torch version can change."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

import models
from common.models import resnet20

LEARNING_RATE, MOMENTUM = 1e-3, 0.9


@dataclass(frozen=True)
class Workload:
    layers: Callable[[], nn.Module]
    optimizer: str | None  # None for inference
    example_shape: tuple[int, ...]
    batch_size: int
    steps_per_round: int
    tokens_below: int = 0  # if set, the inputs are integers
    # Where ops are too small to split, PyTorch's threads only wait for each other. On a busy
    # machine that slows the CPU many times over, which would flatter the other backends.
    single_threaded: bool = False
    # Under FSDP, where the backend has devices.
    devices: int = 1
    # Ten steps in float64, which take too long for the large models.
    checks_float64: bool = False

    def model(self, dtype: torch.dtype) -> nn.Module:
        # NumPy promises that RandomState's stream never changes; PyTorch makes no such promise.
        random = np.random.RandomState(0)
        noise = torch.from_numpy(random.standard_normal(1_000_003)).to(dtype)
        model = self.layers().to(dtype)
        for name, parameter in model.named_parameters():
            values = parameter.detach().view(-1)
            for part in values.split(len(noise)):
                part.copy_(noise.roll(random.randint(len(noise)))[: len(part)])
            if parameter.dim() > 1:
                values /= math.sqrt(math.prod(parameter.shape[1:]))
            else:
                # Small residual branches keep ResNet-50 from magnifying rounding errors.
                gain = 0.1 if name.endswith("bn3.weight") else 1
                values.mul_(0.02).add_(gain if name.endswith("weight") else 0)
        return model

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer | None:
        if self.optimizer is None:
            return None
        options = {"momentum": MOMENTUM} if self.optimizer == "SGD" else {}
        kind = getattr(torch.optim, self.optimizer)
        return kind(model.parameters(), lr=LEARNING_RATE, **options)

    def batches(self, dtype: torch.dtype) -> list[tuple[torch.Tensor, torch.Tensor]]:
        random = np.random.RandomState(1)
        shape = (self.batch_size, *self.example_shape)
        batches = []
        for position in range(8 if self.optimizer else models.CACHE_LENGTH):
            if self.tokens_below:
                inputs = torch.from_numpy(random.randint(self.tokens_below, size=shape))
            else:
                inputs = torch.from_numpy(random.randn(*shape)).to(dtype)
            if self.optimizer is None:
                inputs[:, 1] = position
            labels = random.randint(models.CLASSES, size=self.batch_size)
            batches.append((inputs, torch.from_numpy(labels)))
        return batches


WORKLOADS = {
    "transformer": Workload(
        models.transformer, "AdamW", (4, 8), 2, 10, single_threaded=True, checks_float64=True
    ),
    "mlp": Workload(models.mlp, "SGD", (784,), 128, 50, checks_float64=True),
    "resnet": Workload(resnet20, "SGD", (3, 32, 32), 32, 3, checks_float64=True),
    "resnet50": Workload(models.resnet50, "SGD", (3, 128, 128), 8, 1),
    "bert": Workload(models.Bert, "SGD", (64,), 4, 1, tokens_below=models.BERT_VOCABULARY),
    "vit": Workload(models.small_vit, "AdamW", (3, 32, 32), 16, 2, devices=4),
    "gpt2": Workload(models.Gpt2, None, (2,), 1, 8, tokens_below=models.GPT2_VOCABULARY),
}
