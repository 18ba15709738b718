"""Trains a small network on digits, with one replica for each device of every host."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, evaluation
from common.images import ImageData, load_images
from common.models import convnet


def train(ordinal: int, data: ImageData, args: argparse.Namespace) -> None:
    device = torch_xla.device()
    training, held_out = (
        TensorDataset(part.images / 255, part.labels) for part in (data.training, data.held_out)
    )
    torch.manual_seed(args.seed)
    model = convnet(data.training.images.shape[1], len(data.classes)).to(device)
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
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--data", default="digits", help="digits, or a folder or URL of IDX files or images")
    add("--epochs", type=count(1), default=5, help="passes over the training images")
    add("--batch-size", type=count(1), default=25, help="images per step on each replica")
    add("--lr", type=cli.positive_float, default=3e-3, help="learning rate")
    add("--seed", type=int, default=0, help="for the weights and dropout")
    args = parser.parse_args(argv)
    with cli.exit_on_bad_input():
        data = load_images(args.data, 28)
    torch_xla.launch(train, (data, args))


if __name__ == "__main__":
    main()
