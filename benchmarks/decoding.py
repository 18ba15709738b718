"""Compare the tokens a second of `generate` with default arguments and with a static cache.

The model is GPT-2 with random weights. Both ways take turns in one process, after compiling.
"""

import argparse
import copy
import statistics
import time
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import torch_xla

TARGET = 0.9
CASES = ((1, 12), (8, 100))  # the batch size, and the prompt's length
WAYS = {"default": {}, "static": {"cache_implementation": "static"}}


def tokens_per_second(model: Any, ids: torch.Tensor, tokens: int, options: dict[str, str]) -> float:
    start = time.perf_counter()
    mask = torch.ones_like(ids).to("xla")
    result = model.generate(ids.to("xla"), attention_mask=mask, max_new_tokens=tokens, **options)
    return (result.cpu().numel() - ids.numel()) / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=128, help="new tokens for each prompt")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    config = GPT2Config(n_layer=arguments.layers, eos_token_id=None)
    weights = GPT2LMHeadModel(config).eval().to(torch_xla.device())
    print(
        "| Batch | Prompt | Default (tokens/s) | Static (tokens/s) | Ratio |\n" + "|---" * 5 + "|"
    )
    ratios = []
    for rows, length in CASES:
        model = copy.copy(weights)  # which does not remember the last case's static cache
        ids = torch.randint(config.vocab_size, (rows, length))
        rounds = [
            [tokens_per_second(model, ids, arguments.tokens, options) for options in WAYS.values()]
            for _ in range(1 + arguments.rounds)
        ][1:]
        default, static = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(statistics.median(ours / theirs for ours, theirs in rounds))
        print(f"| {rows} | {length} | {default:.1f} | {static:.1f} | {ratios[-1]:.2f} |")
    verdict = "holds" if min(ratios) >= TARGET else "MISSED"
    print(f"At least {TARGET} of a static cache's tokens a second: {verdict}")


if __name__ == "__main__":
    main()
