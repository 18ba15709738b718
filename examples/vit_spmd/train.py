"""Trains a Vision Transformer as one SPMD program on all hosts, and shows where its weights are."""

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.distributed.parallel_loader import MpDeviceLoader
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from common import cli, evaluation
from common.streaming import loader_of, open_images
from vit_spmd.model import Block, VisionTransformer

# The batch is split along the first. FSDP expects that name, and splits the weights along it too.
AXES = ("fsdp", "model")


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = cli.parser(__doc__)
    add, count = parser.add_argument, cli.at_least
    add("--data", help="folder or URL of classes, or a pack; without it, fake data")
    add("--sharding", choices=["data", "fsdp", "tensor"], default="fsdp", help="what to split")
    add("--model-axis", type=count(1), help="devices that share a matrix; 2 if their count is even")
    add("--steps", type=count(1), default=100, help="training steps")
    add("--batch-size", type=count(1), default=64, help="images per step, over all devices")
    add("--lr", type=cli.positive_float, default=1e-4, help="learning rate")
    add("--log-steps", type=count(1), default=10, help="steps between lines of the log")
    add("--workers", type=count(0), default=0, help="loader processes")
    add("--image-size", type=count(1), default=224, help="side to scale the images to")
    add("--patch-size", type=count(1), default=16, help="side of a patch")
    add("--width", type=count(1), default=768, help="features of a token")
    add("--depth", type=count(1), default=12, help="Transformer blocks")
    add("--heads", type=count(1), default=12, help="attention heads")
    return parser.parse_args(argv)


def make_mesh(sharding: str, model_axis: int | None = None) -> xs.Mesh:
    count = xr.global_runtime_device_count()
    across = (model_axis or math.gcd(count, 2)) if sharding == "tensor" else 1
    if count % across:
        raise ValueError(f"--model-axis is {across}, which does not divide {count} device(s)")
    return xs.HybridMesh(ici_mesh_shape=(count // across, across), axis_names=AXES)


def split_block(block: Block, mesh: xs.Mesh) -> None:
    """Each device gets some heads and some hidden units, so only a block's outputs are summed."""
    for layer in (block.query, block.key, block.value, block.expand):
        xs.mark_sharding(layer.weight, mesh, ("model", "fsdp"))
        xs.mark_sharding(layer.bias, mesh, ("model",))
    for layer in (block.mix, block.contract):
        xs.mark_sharding(layer.weight, mesh, ("fsdp", "model"))


def shard(model: VisionTransformer, mesh: xs.Mesh, sharding: str) -> nn.Module:
    model.to(torch_xla.device())  # the weights stay on the host until their shards are known
    if sharding == "data":
        return model
    for block in model.blocks:
        assert isinstance(block, Block)
        if sharding == "tensor":
            split_block(block, mesh)
        # Without a mark, the tokens could take the weights' sharding instead of the batch's.
        block.register_forward_hook(
            lambda _block, _inputs, x: xs.mark_sharding_with_gradients(
                x, mesh, ("fsdp", None, None)
            )
        )
    return SpmdFullyShardedDataParallel(model, mesh=mesh)


def main(argv: Sequence[str] | None = None) -> list[float]:
    args = parse_arguments(argv)
    xr.use_spmd()
    torch.manual_seed(0)
    samples = args.steps * args.batch_size
    with cli.exit_on_bad_input():
        training, held_out, classes = open_images(args.data, args.image_size, samples)
        mesh = make_mesh(args.sharding, args.model_axis)
        by_image = xs.ShardingSpec(mesh, ("fsdp", None, None, None), minibatch=True)
        rows = by_image.local_rows(args.batch_size)
        sizes = args.image_size, args.patch_size, args.width, args.depth, args.heads
        model = shard(VisionTransformer(classes, *sizes), mesh, args.sharding)
    xm.master_print(f"{args.sharding} sharding on the mesh {dict(mesh.shape())}")

    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    loader = loader_of(training, args.batch_size, args.steps, rows, args.workers)
    tracker, losses = xm.RateTracker(), []

    def log(step: int, loss: torch.Tensor) -> None:
        losses.append(loss.item())
        xm.master_print(f"step {step}: loss {losses[-1]:.5f}, {tracker.rate():.2f} images/s")

    batches = MpDeviceLoader(loader, torch_xla.device(), input_sharding=by_image)
    for step, (images, labels) in enumerate(batches, 1):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        tracker.add(args.batch_size)
        if step % args.log_steps == 0 or step == args.steps:
            xm.add_step_closure(log, (step, loss))

    xm.master_print(podling.sharding_report({"images": images, "model": model}))
    if held_out is not None:
        accuracy = evaluation.accuracy(model, held_out, args.batch_size, input_sharding=by_image)
        xm.master_print(f"held-out accuracy: {accuracy:.1%}")
    return losses


if __name__ == "__main__":
    main()
