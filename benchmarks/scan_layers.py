"""Compare a Llama's training step under `scan_layers` with the same step unrolled.

For each depth it reports the time that the step takes to compile, with and without AdamW, and the
median time that the host takes to record a steady one. The disk cache is off.
"""

import argparse
import os
import statistics
import sys
import time
from typing import Any

os.environ["PODLING_CACHE_MB"] = "0"

import torch
import transformers as hf
from torch import nn

import torch_xla
from torch_xla.debug import metrics
from torch_xla.experimental.scan_layers import scan_layers

TARGET = 1 / 3


class Layer(nn.Module):
    """Hands the rotary embeddings on, beside the hidden states."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, hidden: torch.Tensor, rotation: Any) -> tuple[torch.Tensor, Any]:
        return self.layer(hidden, position_embeddings=rotation), rotation


def compile_seconds() -> float:
    return (metrics.metric_data("CompileTime") or (0, 0))[1] / 1e9


def measure(depth: int, scans: bool, optimizes: bool) -> tuple[float, float]:
    """Seconds to compile the first step, and to record a later one."""
    config = hf.LlamaConfig(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=depth,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    llama = hf.LlamaForCausalLM(config).to("xla")
    model, layers = llama.model, [Layer(it) for it in llama.model.layers]
    optimizer = torch.optim.AdamW(llama.parameters())
    ids, positions = torch.randint(512, (2, 32)).to("xla"), torch.arange(32)[None].to("xla")

    def step() -> float:
        start = time.thread_time()
        optimizer.zero_grad()
        with torch.autocast("xla", torch.bfloat16):
            hidden = model.embed_tokens(ids)
            carry = hidden, model.rotary_emb(hidden, positions)
            if scans:
                carry = scan_layers(layers, carry)
            for layer in () if scans else layers:
                carry = layer(*carry)
            logits = llama.lm_head(model.norm(carry[0]))
            nn.functional.cross_entropy(logits.flatten(0, 1), ids.flatten()).backward()
        if optimizes:
            optimizer.step()
        return time.thread_time() - start

    before, recording = compile_seconds(), []
    for i in range(1 if optimizes else 8):
        recording.append(step())
        torch_xla.sync(wait=True)
        if i == 0:
            compiling = compile_seconds() - before
    return compiling, statistics.median(recording)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--optimizer", action="store_true", help="compile AdamW's step too")
    options = parser.parse_args()
    print("| Layers | Compile, unrolled | Scanned | Ratio | Host, unrolled | Scanned |")
    print("|---|---|---|---|---|---|")
    for depth in options.layers:
        # The loop goes first, so that it pays for whatever the compiler does once.
        scanned, unrolled = (measure(depth, it, options.optimizer) for it in (True, False))
        ratio = scanned[0] / unrolled[0]
        print(
            f"| {depth} | {unrolled[0]:.1f} s | {scanned[0]:.1f} s | {ratio:.2f} "
            f"| {unrolled[1] * 1e3:.0f} ms | {scanned[1] * 1e3:.0f} ms |"
        )
    if depth >= 32 and ratio > TARGET:
        sys.exit(f"The ratio is above {TARGET:.2f}.")


if __name__ == "__main__":
    main()
