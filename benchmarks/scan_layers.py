"""Compare Llama's decoder layers under `scan_layers` with the same layers unrolled.

It reports the CPU time that a forward and backward pass takes to compile, with the disk cache off,
and the median time that the host takes to record a later one. One plain layer shows what no
loop can save. With XLA_USE_SPMD=1 CPU_NUM_DEVICES=4, the weights and the batch are split.
With --target, the layers have the sizes of Llama 3 8B, and are split over its devices. It is that
target's compiler in a dry run, and the times are those of the clock.
"""

import argparse
import os
import statistics
import sys
import time
from typing import Any

import torch
import transformers as hf
from torch import nn

import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from podling.dry_run.journal import Settings
from podling_cli.fit import command
from torch_xla.experimental.scan_layers import scan_layers

STEPS = 4
IS_DRY_RUN = "PODLING_DRY_RUN" in os.environ
# A dry run's compiler has a process of its own.
clock = time.perf_counter if IS_DRY_RUN else time.process_time


class Layer(nn.Module):
    """Hands the rotary embeddings on, beside the hidden states."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor, rotation: Any) -> tuple[torch.Tensor, Any]:
        return self.layer(hidden, position_embeddings=rotation), rotation


def measure(depth: int, scans: bool, autocast: bool, adam: bool) -> tuple[float, float]:
    """Seconds to compile, and to record."""
    width, inner, heads, rows, length = (
        (4096, 14336, 32, 8, 2048) if IS_DRY_RUN else (256, 688, 8, 4, 32)
    )
    config = hf.LlamaConfig(
        vocab_size=8,
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
    )
    with torch.device("xla" if IS_DRY_RUN else "cpu"):
        model, hidden = hf.LlamaModel(config), torch.randn(rows, length, width)
        rotation = tuple(
            it.to("xla") for it in model.rotary_emb(hidden, torch.arange(length)[None])
        )
    layers, hidden = nn.ModuleList(map(Layer, model.layers)).to("xla"), hidden.to("xla")
    if xr.is_spmd():
        mesh = xs.get_1d_mesh("fsdp")
        for tensor in hidden, *layers.parameters():
            xs.mark_sharding(tensor, mesh, ("fsdp", *[None] * (tensor.dim() - 1)))
    torch_xla.sync(wait=True)
    optimizer = torch.optim.AdamW(layers.parameters())

    def step() -> None:
        optimizer.zero_grad()
        carry = hidden.detach().requires_grad_(), rotation
        with torch.autocast("xla", torch.bfloat16, enabled=autocast):
            if scans:
                carry = scan_layers(layers, carry)
            for layer in () if scans else layers:
                carry = layer(*carry)
        carry[0].square().mean().backward()
        if adam:
            optimizer.step()

    recording, running = [], []
    for _ in range(STEPS):
        start = time.thread_time()
        step()
        recording.append(time.thread_time() - start)
        start = clock()
        torch_xla.sync(wait=True)
        running.append(clock() - start)
    return running[0] - running[-1], statistics.median(recording)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--adam", action="store_true", help="with AdamW")
    parser.add_argument("--target", help="such as h100-1, which needs the extra `cuda`")
    options = parser.parse_args()
    if options.target:
        again = [sys.executable, __file__, f"--layers={options.layers}"]
        with command.dry_run(again, Settings(options.target, False, 0), None, False) as (
            journal,
            _,
        ):
            return print(command.last_output(journal))
    if IS_DRY_RUN:  # it compiles no large program before the second step
        xr.use_spmd()
        optimizer = torch.optim.SGD([torch.ones(1, device="xla", requires_grad=True)])
        for _ in range(2):
            optimizer.step()
    os.environ["PODLING_CACHE_MB"] = "0"
    torch.ones(2, 2).to("xla").exp().sum().item()  # for what the compiler does only once
    print("| | One layer | Unrolled | Scanned | Ratio | Host, unrolled | Host, scanned |")
    print("|---|---|---|---|---|---|---|")
    for name, autocast in ("float32", False), ("autocast", True):
        ours, theirs = (measure(options.layers, it, autocast, options.adam) for it in (True, False))
        one, _ = measure(1, False, autocast, options.adam)
        print(
            f"| {name} | {one:.1f} s | {theirs[0]:.1f} s | {ours[0]:.1f} s "
            f"| {ours[0] / theirs[0]:.2f} | {theirs[1] * 1e3:.0f} ms | {ours[1] * 1e3:.0f} ms |"
        )


if __name__ == "__main__":
    main()
