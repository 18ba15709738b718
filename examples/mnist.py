"""Trains a small network on digits, with one replica for each device of every host."""

import argparse
import sys
from collections.abc import Sequence

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import arguments
import evaluation
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from image_data import ImageData, load_images
from torch_xla.distributed.parallel_loader import MpDeviceLoader


def network(channels: int, classes: int) -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(channels, 16, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(16, 32, 5), nn.AdaptiveMaxPool2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(32 * 4 * 4, classes)),
    )


def train(ordinal: int, data: ImageData, args: argparse.Namespace) -> None:
    device = torch_xla.device()
    training, held_out = (
        TensorDataset(part.images / 255, part.labels) for part in (data.training, data.held_out)
    )
    torch.manual_seed(args.seed)
    model = network(data.training.images.shape[1], len(data.classes)).to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.Adam(model.parameters(), args.lr)

    sampler: DistributedSampler[int] = DistributedSampler(training, xr.world_size(), ordinal)
    batch_size = min(args.batch_size, len(sampler))
    loader = DataLoader(training, batch_size, sampler=sampler, drop_last=True)
    for epoch in range(1, args.epochs + 1):
        sampler.set_epoch(epoch)
        for images, labels in MpDeviceLoader(loader, device):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            xm.optimizer_step(optimizer)  # averages the replicas' gradients first
        accuracy = evaluation.accuracy(model, held_out, args.batch_size)
        xm.master_print(
            f"epoch {epoch} on {xr.world_size()} replica(s): "
            f"loss {loss.item():.3f}, held-out accuracy {accuracy:.1%}"
        )


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, arguments.at_least
    add("--data", default="digits", help="digits, or a folder or URL of IDX files or images")
    add("--epochs", type=count(1), default=5, help="passes over the training images")
    add("--batch-size", type=count(1), default=25, help="images per step on each replica")
    add("--lr", type=arguments.positive_float, default=3e-3, help="learning rate")
    add("--seed", type=int, default=0, help="for the weights and dropout")
    args = parser.parse_args(argv)
    try:
        data = load_images(args.data, 28)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    torch_xla.launch(train, (data, args))


if __name__ == "__main__":
    main()
