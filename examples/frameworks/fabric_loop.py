"""Trains a digit classifier with Fabric. Without a TPU, start it by `podling run --simulate`."""

import argparse
import functools
from collections.abc import Sequence

import torch
from lightning.fabric import Fabric
from torch.utils.data import DataLoader

import digits


def train(fabric: Fabric, args: argparse.Namespace) -> None:
    fabric.seed_everything(0)
    training, held_out = digits.datasets()
    network = digits.network()
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), 1e-2))
    loader = fabric.setup_dataloaders(DataLoader(training, 64, shuffle=True))
    held_out_pixels, held_out_labels = fabric.to_device(held_out.tensors)
    for epoch in range(1, args.epochs + 1):
        for pixels, labels in loader:
            loss = torch.nn.functional.cross_entropy(model(pixels), labels)
            fabric.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
        mean = fabric.all_reduce(loss.detach(), reduce_op="mean")
        with torch.no_grad():
            accuracy = (model(held_out_pixels).argmax(1) == held_out_labels).float().mean().item()
        fabric.print(
            f"epoch {epoch} on {fabric.world_size} x {fabric.device.type}: "
            f"loss {mean:.5f}, accuracy {accuracy:.3f}"
        )
    fabric.save(args.output, {"model": model, "optimizer": optimizer})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--accelerator", default="tpu")
    add("--devices", default="auto", help="on a TPU, 1 or all")
    add("--strategy", default="auto")
    add("--epochs", type=int, default=4)
    add("--output", default="./digits.pt", help="file for the checkpoint")
    args = parser.parse_args(argv)
    fabric = Fabric(accelerator=args.accelerator, devices=args.devices, strategy=args.strategy)
    fabric.launch(functools.partial(train, args=args))


if __name__ == "__main__":
    main()
