"""The data and the network of the Accelerate, Lightning and Fabric examples."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset


def datasets() -> tuple[TensorDataset, TensorDataset]:
    """1,536 training and 261 held-out digits of 8 x 8 pixels, which come with scikit-learn."""
    pixels, labels = (torch.tensor(part) for part in load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    training, held_out = (
        TensorDataset(pixels[part].float() / 16, labels[part]) for part in order.split(1536)
    )
    return training, held_out


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 10))
