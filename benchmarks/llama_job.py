"""Trains a Llama from random weights on random tokens. It is the script that fit.py asks about."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32, help="32 gives 6.7 billion parameters")
    parser.add_argument("--length", type=int, default=512)
    args = parser.parse_args()

    xr.use_spmd()
    mesh = xs.get_1d_mesh("fsdp")
    config = LlamaConfig(num_hidden_layers=args.layers, use_cache=False)
    with torch.device("xla"):
        llama = LlamaForCausalLM(config)
    for layer in llama.model.layers:  # else the tokens could take the weights' sharding
        layer.register_forward_hook(
            lambda _layer, _inputs, x: xs.mark_sharding_with_gradients(
                x, mesh, ("fsdp", None, None)
            )
        )
    model = SpmdFullyShardedDataParallel(llama, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())

    for step in range(1000):
        tokens = torch.randint(config.vocab_size, (mesh.size(), args.length)).to("xla")
        xs.mark_sharding(tokens, mesh, ("fsdp", None))
        with torch.autocast("xla", torch.bfloat16):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        print(f"step {step}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
