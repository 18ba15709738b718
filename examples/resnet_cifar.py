"""Trains ResNet-20 with an ordinary PyTorch loop.

Podling needs only `import torch_xla`, which `--device xla` does, and `.to(device)`.
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import arguments
import reporting
import sampling
from image_data import Samples, load_images
from resnet import resnet20

Transform = Callable[[torch.Tensor], torch.Tensor]


@dataclass(frozen=True)
class Result:
    accuracy: float
    images_per_second: float
    compiles: int | None


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add, count = parser.add_argument, arguments.at_least
    add("--device", type=arguments.device, default="xla", help="where to train")
    add("--data", default="digits", help="digits, cifar10, or a folder or URL of images")
    add("--download-to", type=Path, default="data", help="folder that keeps CIFAR-10")
    add("--image-size", type=count(8), default=32, help="side to scale an image folder's files to")
    add("--epochs", type=count(1), default=3, help="passes over the training images")
    add("--batch-size", type=count(1), default=50, help="images per step")
    add("--lr", type=arguments.positive_float, default=0.1, help="peak learning rate")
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
    steps = len(batches)
    optimizer = torch.optim.SGD(
        model.parameters(), args.lr, momentum=0.9, weight_decay=5e-4, nesterov=True
    )
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=steps)

    model.train()
    start = time.perf_counter()
    with reporting.progress_bar() as progress:
        task = progress.add_task("starting", total=steps)
        for step, batch in enumerate(batches, 1):
            images = normalize(augment(data.images[batch], args.shift, args.flip)).to(args.device)
            labels = data.labels[batch].to(args.device)
            loss = nn.functional.cross_entropy(model(images), labels)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            progress.advance(task)
            # The last read also keeps the clock running until the device has finished.
            if step % reporting.STEPS_PER_READ == 0 or step == steps:
                progress.update(task, description=f"loss {loss.item():.3f}")
        return batches.numel() / (time.perf_counter() - start)


def main(argv: Sequence[str] | None = None) -> Result:
    args = parse_arguments(argv)
    try:
        data = load_images(args.data, args.image_size, args.download_to)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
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
    result = Result(accuracy, speed, reporting.compile_count(args.device))
    print(f"held-out accuracy: {result.accuracy:.1%}")
    print(f"images per second: {result.images_per_second:,.0f}")
    print(f"compiles:          {result.compiles}")
    return result


if __name__ == "__main__":
    main()
