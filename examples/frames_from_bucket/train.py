"""Trains and tests a classifier on shards from `podling pack`, on every device of every host.

Run the same command again after any interruption, and it goes on from its last checkpoint.
"""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader
from torchvision.transforms import v2

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from podling.data import ShardedDataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli
from common.models import conv_norm


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--data", required=True, help="folder or URL that `podling pack --test-fraction` wrote")
    add("--output", required=True, help="folder or URL for the checkpoints and model.pt")
    add("--model", choices=["tiny", "resnet18", "resnet50"], default="resnet18", help="to train")
    add("--image-size", type=count(8), default=224, help="side to crop the frames to")
    add("--epochs", type=count(1), default=10, help="passes over the training frames")
    add("--batch-size", type=count(2), default=64, help="frames per step on each device")
    add("--lr", type=cli.positive_float, default=1e-3, help="peak learning rate")
    add("--workers", type=count(0), default=4, help="loader processes for each device")
    add("--save-every", type=count(1), default=500, help="steps between checkpoints")
    add("--log-every", type=count(1), default=50, help="steps between lines of the log")
    add("--seed", type=count(0), default=0, help="for the weights, the order and the augmentation")
    return parser.parse_args(argv)


def open_data(args: argparse.Namespace) -> tuple[ShardedDataset, ShardedDataset]:
    # Frames travel as bytes, a quarter of the size of floats, and the device scales them.
    crop = [v2.RandomResizedCrop(args.image_size, scale=(0.5, 1)), v2.RandomHorizontalFlip()]
    centre = [v2.Resize(args.image_size), v2.CenterCrop(args.image_size)]
    training = ShardedDataset(
        args.data,
        "train",
        batch_size=args.batch_size,
        transform=v2.Compose([*crop, v2.PILToTensor()]),
        seed=args.seed,
    )
    held_out = ShardedDataset(
        args.data,
        "test",
        batch_size=args.batch_size,
        transform=v2.Compose([*centre, v2.PILToTensor()]),
        shuffle=False,
        remainder="mask",
    )
    if not training.classes:
        raise ValueError(f"{args.data} names no classes. Pack it by class folders, or --labels.")
    return training, held_out


def build_model(name: str, classes: int) -> nn.Module:
    if name == "tiny":  # to rehearse with
        layers = [conv_norm(3, 32, 3, stride=2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers, nn.Dropout(0.2), nn.Linear(32, classes))
    model = torchvision.models.get_model(name)
    model.fc = nn.Sequential(nn.Dropout(0.2), nn.Linear(model.fc.in_features, classes))
    return model


def on_device(data: ShardedDataset, args: argparse.Namespace) -> MpDeviceLoader:
    loader = DataLoader(data, args.batch_size, num_workers=args.workers)
    return MpDeviceLoader(loader, torch_xla.device())


def log(epoch: int, step: int, loss: torch.Tensor) -> None:
    xm.master_print(f"epoch {epoch + 1}, step {step}: loss {loss.item():.3f}", flush=True)


def train(model: nn.Module, data: ShardedDataset, args: argparse.Namespace) -> None:
    steps = max(args.epochs * (len(data) // args.batch_size), 1)
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: (1 + math.cos(math.pi * min(step / steps, 1))) / 2
    )
    state: dict[str, Any] = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "data": data,
        "random": podling.RandomState(),
    }
    checkpoints = CheckpointManager(args.output, args.save_every, max_to_keep=2)
    step = 0
    if saved := checkpoints.all_steps():
        checkpoints.restore(step := saved[-1], state)
        xm.master_print(f"resuming from step {step}", flush=True)
    if data.epoch >= args.epochs:
        return

    loader = on_device(data, args)
    for epoch in range(data.epoch, args.epochs):
        for frames, labels in loader:
            loss = nn.functional.cross_entropy(model(frames / 127.5 - 1), labels)
            loss.backward()
            xm.optimizer_step(optimizer)
            optimizer.zero_grad()
            schedule.step()
            step += 1
            if step % args.log_every == 0:
                xm.add_step_closure(log, (epoch, step, loss))
            checkpoints.save_async(step, state)
    checkpoints.save(step, state, force=True)


@torch.no_grad()
def test(model: nn.Module, data: ShardedDataset, args: argparse.Namespace) -> None:
    counts = torch.zeros(2, dtype=torch.int64, device=torch_xla.device())
    model.eval()
    # Every batch has one shape, and `real` is false for the frames that pad the last.
    for frames, labels, real in on_device(data, args):
        is_right = model(frames / 127.5 - 1).argmax(1) == labels
        counts += torch.stack([is_right & real, real]).sum(1)
    right, seen = xm.mesh_reduce("counts", counts, torch.stack).sum(0).tolist()
    xm.master_print(f"test accuracy: {right / seen:.1%} of {seen:,} frames", flush=True)


def run(ordinal: int, args: argparse.Namespace) -> None:
    training, held_out = open_data(args)
    xm.master_print(f"{training.num_samples:,} training frames, on {xr.world_size()} device(s)")
    torch.manual_seed(args.seed)
    model = build_model(args.model, len(training.classes or ())).to(torch_xla.device())
    train(model, training, args)
    # Each replica has BatchNorm statistics of its own. Test the ones that are saved.
    xm.collective_broadcast(list(model.buffers()))
    xm.save(model.state_dict(), f"{args.output.rstrip('/')}/model.pt", global_master=True)
    test(model, held_out, args)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    with cli.exit_on_bad_input():  # once, before each replica would report the same
        open_data(args)
        CheckpointManager(args.output, 1, chkpt_on_preemption=False).all_steps()
    torch_xla.launch(run, (args,))


if __name__ == "__main__":
    main()
