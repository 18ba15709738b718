"""Trains ResNet-50 on every device of every host, as replicas or as one SPMD program."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import torchvision
from torch import nn

import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.test.test_utils import print_training_update

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, evaluation
from common.streaming import Images, loader_of, open_images

IMAGENET_SIZE = 1_281_167


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--datadir", help="folder or URL of classes, or a pack")
    source.add_argument("--fake_data", action="store_true", help="train on noise")
    add, count = parser.add_argument, cli.at_least
    add("--sharding", choices=["batch"], help="run one SPMD program instead of replicas")
    add("--model", choices=["resnet18", "resnet50"], default="resnet50", help="from torchvision")
    add("--img_dim", type=count(32), default=224, help="side to scale the images to")
    add("--batch_size", type=count(2), default=128, help="images per step on each device")
    add("--num_epochs", type=count(1), default=18, help="passes over the training images")
    add("--num_steps", type=count(1), help="most steps in an epoch")
    add("--log_steps", type=count(1), default=20, help="steps between lines of the log")
    add("--num_workers", type=count(0), default=4, help="loader processes for each replica")
    add("--lr", type=cli.positive_float, default=0.1, help="peak learning rate")
    return parser.parse_args(argv)


def log(epoch: int, step: int, loss: torch.Tensor, tracker: xm.RateTracker) -> None:
    if xr.is_spmd() and not xm.is_master_ordinal(local=False):
        return  # every host has the same loss
    print_training_update(
        loss.device, step, loss.item(), tracker.rate(), tracker.global_rate(), epoch
    )


def train(
    ordinal: int, training: Images, held_out: Images | None, classes: int, args: argparse.Namespace
) -> None:
    device = torch_xla.device()
    count = xr.global_runtime_device_count() if args.sharding else xr.world_size()
    batch_size = count * max(min(args.batch_size, len(training) // count), 1)  # on all devices
    steps = min(max(len(training) // batch_size, 1), args.num_steps or sys.maxsize)
    spec, rows = None, list(range(ordinal, batch_size, count))
    if args.sharding:
        spec = xs.ShardingSpec(xs.get_1d_mesh("data"), ("data", None, None, None), minibatch=True)
        rows = spec.local_rows(batch_size)
    each = batch_size // xr.world_size()  # of one replica

    torch.manual_seed(0)
    model = torchvision.models.get_model(args.model, num_classes=classes).to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, steps * args.num_epochs + 1)

    for epoch in range(1, args.num_epochs + 1):
        loader = loader_of(training, batch_size, steps, rows, args.num_workers, epoch - 1)
        tracker = xm.RateTracker()
        batches = MpDeviceLoader(loader, device, input_sharding=spec)
        for step, (images, labels) in enumerate(batches, 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            xm.optimizer_step(optimizer)
            schedule.step()
            tracker.add(each)
            if step % args.log_steps == 0 or step == steps:
                xm.add_step_closure(log, (epoch, step, loss, tracker))
        torch_xla.sync()
        if held_out is not None:
            accuracy = evaluation.accuracy(model, held_out, each, spec)
            xm.master_print(f"| Test Epoch={epoch} Accuracy={accuracy:.1%}")


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    with cli.exit_on_bad_input():
        data = open_images(args.datadir, args.img_dim, IMAGENET_SIZE)
    if args.sharding:
        xr.use_spmd()
        train(0, *data, args)
    else:
        torch_xla.launch(train, (*data, args))


if __name__ == "__main__":
    main()
