"""Trains ResNet-20 with an ordinary PyTorch loop.

Podling needs only `import torch_xla`, which common/cli.py has, and `.to(device)`.
"""

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, reporting, sampling
from common.images import Samples, load_images
from common.models import resnet20

Transform = Callable[[torch.Tensor], torch.Tensor]


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--device", type=cli.device, default="xla", help="where to train")
    add("--data", default="digits", help="digits, cifar10, or a folder or URL of images")
    add("--download-to", type=Path, default="data", help="folder that keeps CIFAR-10")
    add("--image-size", type=count(8), default=32, help="side to scale an image folder's files to")
    add("--epochs", type=count(1), default=3, help="passes over the training images")
    add("--batch-size", type=count(1), default=50, help="images per step")
    add("--lr", type=cli.positive_float, default=0.1, help="peak learning rate")
    add("--shift", type=count(0), default=1, help="most pixels to move a training image by")
    add("--flip", action="store_true", help="mirror half of the training images")
    add("--seed", type=int, default=0, help="for the weights, the batches and their augmentation")
    return parser.parse_args(argv)


def normalizer(images: torch.Tensor) -> Transform:
    """A function that gives each channel of images like these mean 0 and deviation 1."""
    # An even sample is precise enough, and spares a float copy of the whole set.
    sample = images[:: max(1, len(images) // 2000)].float()
    deviation, mean = torch.std_mean(sample, dim=(0, 2, 3), keepdim=True)
    return lambda batch: (batch - mean) / deviation.clamp(min=1)


def augment(images: torch.Tensor, shift: int, flip: bool) -> torch.Tensor:
    count, _, height, width = images.shape
    padded = nn.functional.pad(images, [shift] * 4)
    corners = torch.randint(2 * shift + 1, (count, 2)).tolist()
    images = torch.stack(
        [padded[i, :, y : y + height, x : x + width] for i, (y, x) in enumerate(corners)]
    )
    return torch.where(torch.rand(count, 1, 1, 1) < 0.5, images.flip(3), images) if flip else images


def train(model: nn.Module, data: Samples, normalize: Transform, args: argparse.Namespace) -> float:
    """Trains the model and returns the images per second, compiling included."""
    batches = sampling.training_batches(len(data), args.batch_size, args.epochs)
    optimizer = torch.optim.SGD(
        model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4, nesterov=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=len(batches))

    def step(batch: torch.Tensor) -> torch.Tensor:
        images = normalize(augment(data.images[batch], args.shift, args.flip)).to(args.device)
        loss = nn.functional.cross_entropy(model(images), data.labels[batch].to(args.device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss

    model.train()
    return reporting.run_steps(step, batches)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_arguments(argv)
    with cli.exit_on_bad_input():
        data = load_images(args.data, args.image_size, args.download_to)
    print(
        f"{len(data.training):,} training and {len(data.held_out):,} held-out images, "
        f"{len(data.classes)} classes, on {args.device}"
    )

    torch.manual_seed(args.seed)
    model = resnet20(data.training.images.shape[1], len(data.classes)).to(args.device)
    normalize = normalizer(data.training.images)
    speed = train(model, data.training, normalize, args)

    model.eval()
    accuracy = sampling.accuracy(
        lambda batch: model(normalize(data.held_out.images[batch]).to(args.device)),
        data.held_out.labels,
        args.batch_size,
    )
    print(f"held-out accuracy: {accuracy:.1%}")
    print(f"images per second: {speed:,.0f}")
    print(f"compiles:          {reporting.compile_count(args.device)}")


if __name__ == "__main__":
    main()
