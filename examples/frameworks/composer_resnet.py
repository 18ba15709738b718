"""Trains ResNet-20 with Composer, on every device."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from composer import Trainer
from composer.models import ComposerClassifier
from composer.utils import dist, reproducibility
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

import torch_xla
import torch_xla.core.xla_model as xm

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common.models import resnet20


def images(folder: Path | None, train: bool) -> datasets.ImageFolder | datasets.CIFAR10:
    transform = transforms.Compose([transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    if folder:
        return datasets.ImageFolder(folder / ("train" if train else "val"), transform)
    return datasets.CIFAR10("data", train, transform, download=True)


def train(_ordinal: int, data: Sequence[datasets.ImageFolder], args: argparse.Namespace) -> None:
    reproducibility.seed_all(0)
    training, held_out = data
    classes = len(training.classes)
    model = ComposerClassifier(resnet20(3, classes), classes)
    if args.device == "tpu":
        model.to(xm.xla_device())
    sampler = dist.get_sampler(training, drop_last=True, shuffle=True)
    trainer = Trainer(
        model=model,
        device=args.device,
        train_dataloader=DataLoader(training, args.batch_size, sampler=sampler, drop_last=True),
        eval_dataloader=DataLoader(held_out, args.batch_size, sampler=dist.get_sampler(held_out)),
        optimizers=torch.optim.SGD(model.parameters(), args.lr, momentum=0.9),
        max_duration=f"{args.epochs}ep",
        seed=0,
        progress_bar=False,
        log_to_console=True,
        console_log_interval="1ep",
        save_folder=args.output,
        save_interval="1dur",
    )
    trainer.fit()
    trainer.close()


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--data", type=Path, help="train/CLASS/ and val/CLASS/ of one size; by default CIFAR-10")
    add("--device", default="tpu", help="Composer's name for any xla device, or cpu")
    add("--epochs", type=int, default=3)
    add("--batch-size", type=int, default=128, help="on each device")
    add("--lr", type=float, default=0.05)
    add("--output", help="folder for a checkpoint")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    data = images(args.data, True), images(args.data, False)
    torch_xla.launch(train, (data, args), start_method="fork")


if __name__ == "__main__":
    main()
