"""Trains a small convolutional network under torch.compile, torch_xla.compile or capture."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

import podling
import torch_xla
from torch_xla.debug import metrics

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, sampling
from common.images import ImageData, load_images
from common.models import convnet


def train(data: ImageData, args: argparse.Namespace) -> float:
    """Returns the held-out accuracy."""
    torch.manual_seed(0)
    model = convnet(data.training.images.shape[1], len(data.classes)).to("xla")
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    forward = torch.compile(model, backend="openxla") if args.compiler == "torch" else model

    def step(images: torch.Tensor, labels: torch.Tensor) -> None:
        nn.functional.cross_entropy(forward(images), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    if args.compiler == "torch_xla":
        # It raises if a step reads a value, or at a third graph. Adam's first step is the other.
        step = torch_xla.compile(step, full_graph=True, max_different_graphs=2)
    elif args.compiler == "capture":
        step = podling.capture(step)

    for batch in sampling.training_batches(len(data.training), args.batch_size, args.epochs):
        step((data.training.images[batch] / 255).to("xla"), data.training.labels[batch].to("xla"))

    model.eval()
    images, labels = data.held_out.images / 255, data.held_out.labels
    return sampling.accuracy(lambda i: forward(images[i].to("xla")), labels, args.batch_size)


def main(argv: Sequence[str] | None = None) -> float:
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--compiler", choices=["torch", "torch_xla", "capture"], default="torch", help="which one")
    add("--data", default="digits", help="digits, or a folder of IDX files or images")
    add("--epochs", type=count(1), default=3, help="passes over the training images")
    add("--batch-size", type=count(1), default=50, help="images per step")
    args = parser.parse_args(argv)
    with cli.exit_on_bad_input():
        data = load_images(args.data, 28)
    accuracy = train(data, args)
    print(f"held-out accuracy: {accuracy:.1%}")
    print(f"compiles:          {metrics.counter_value('UncachedCompile')}")
    return accuracy


if __name__ == "__main__":
    main()
