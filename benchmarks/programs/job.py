"""Trains one row on `xla`, split over the devices as users of torch_xla split it."""

import argparse

import torch
from torch import nn

import podling
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from programs import rows, torch_models
from programs.rows import Row
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel


def batch_spec(row: Row, dims: int) -> tuple[str | None, ...]:
    return ("fsdp", "second" if row.layout == "sequence" else None, None, None)[:dims]


def shard(row: Row, model: nn.Module, mesh: xs.Mesh) -> nn.Module:
    if row.layout == "fsdp":
        return SpmdFullyShardedDataParallel(model, mesh=mesh)
    for layer in model.get_submodule("model.layers").children():
        layer.register_forward_hook(
            lambda _layer, _inputs, x: xs.mark_sharding_with_gradients(x, mesh, batch_spec(row, 3))
        )
    features = "second" if row.layout == "tensor" else None
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            narrows = "o_proj" in name or "down_proj" in name
            xs.mark_sharding(weight, mesh, ("fsdp", features) if narrows else (features, "fsdp"))
    return model


def train(_ordinal: int, row: Row, steps: int) -> None:
    mesh = None
    if row.layout not in ("one", "replicas") and not row.is_searched:
        xr.use_spmd()
        mesh = xs.Mesh(list(range(row.devices)), row.mesh, ("fsdp", "second"))
    with torch.device("xla"):
        model = torch_models.model_of(row)
    if mesh is not None:
        model = shard(row, model, mesh)
    elif row.is_searched:
        podling.parallelize(model)
    is_replica = row.layout == "replicas"
    if is_replica:
        xm.broadcast_master_param(model)
    optimizer = torch_models.optimizer_of(row, model)

    for _ in range(steps):
        batch = torch_models.random_batch(row, row.load if is_replica else row.batch)
        batch = {name: tensor.to("xla") for name, tensor in batch.items()}
        if mesh is not None:
            for tensor in batch.values():
                xs.mark_sharding(tensor, mesh, batch_spec(row, tensor.dim()))
        loss = torch_models.loss_of(row, model, batch)
        loss.backward()
        if is_replica:
            xm.optimizer_step(optimizer)
        else:
            optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    xm.master_print(f"loss {loss.item():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("row", choices=list(rows.ROWS))
    parser.add_argument("--steps", type=rows.positive, default=6)
    rows.add_size_options(parser)
    args = parser.parse_args()
    row = rows.chosen(args.row, args)
    if row.layout == "replicas":
        torch_xla.launch(train, (row, args.steps))
    else:
        train(0, row, args.steps)


if __name__ == "__main__":
    main()
