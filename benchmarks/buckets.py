"""Compare the arithmetic of batches that are padded to buckets with that of their exact shapes.

The figures are counts of PyTorch's FlopCounterMode on `meta`, so they do not vary between runs.
Rows have log-normal lengths, and a batch has the length of its longest. For the rows that a mask
selects, the figures come from the products in the compiled programs.
"""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import torch
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

from podling import _engine
from podling.data.buckets import bucket

TARGET, BATCHES = 1.25, 2000

MODELS: dict[str, Callable[[], torch.nn.Module]] = {
    "MiniLM-L6": lambda: hf.BertModel(
        hf.BertConfig(hidden_size=384, intermediate_size=1536, num_hidden_layers=6)
    ),
    "BERT-base": lambda: hf.BertForTokenClassification(hf.BertConfig()),
    "T5-small": lambda: hf.T5ForConditionalGeneration(hf.T5Config()),
    "Qwen2.5-0.5B": lambda: hf.Qwen2ForCausalLM(
        hf.Qwen2Config(
            hidden_size=896,
            intermediate_size=4864,
            num_hidden_layers=24,
            num_attention_heads=14,
            num_key_value_heads=2,
        )
    ),
}


@dataclass
class Job:
    model: str
    rows: int
    medians: tuple[int, ...]  # of the input's tokens, and of the target's
    sigma: float
    limit: int
    is_sorted: bool = False  # as `encode` sorts its sentences


JOBS = {
    "Embedding sentences": Job("MiniLM-L6", 32, (16,), 0.5, 256, is_sorted=True),
    "Embedding passages": Job("MiniLM-L6", 32, (75,), 0.4, 256, is_sorted=True),
    "Tagging sentences": Job("BERT-base", 16, (18,), 0.6, 512),
    "Classifying pairs": Job("BERT-base", 8, (52,), 0.2, 512),
    "Classifying reviews": Job("BERT-base", 8, (170,), 0.6, 512),
    "Translation": Job("T5-small", 16, (25, 28), 0.5, 512),
    "Summaries": Job("T5-small", 8, (250, 28), 0.5, 512),
    "Instructions": Job("Qwen2.5-0.5B", 8, (90,), 0.7, 1024),
    "Conversations": Job("Qwen2.5-0.5B", 1, (1000,), 0.7, 8192),
}


# The tokens of a batch, and the share of them that goes through a language model's head.
SELECTIONS = {
    "Masked tokens of 8 x 128": (1024, 0.15),
    "Masked tokens of 32 x 512": (16384, 0.15),
    "Answers' tokens of 4 x 1,024": (4096, 0.4),
}


def rows_multiplied(counts: np.ndarray, tokens: int) -> np.ndarray:
    """How many rows the product of `hidden[mask]` has in the program that each count runs."""
    hidden, head = torch.zeros(tokens, 768).to("xla"), torch.zeros(768, 3).to("xla")
    rows, latest = {}, 0
    for count in sorted(set(counts.tolist())):
        _engine.start_keeping_modules()
        (hidden[(torch.arange(tokens) < count).to("xla")] @ head).cpu()
        text = "".join(_engine.stop_keeping_modules())
        if product := re.search(r"-> \(tensor<(\d+)x3x", text):
            latest = int(product[1])
        assert latest >= count
        rows[count] = latest
    return np.vectorize(rows.get)(counts)


def terms(lengths: np.ndarray) -> np.ndarray:
    """Arithmetic is a polynomial of the second degree in the lengths."""
    factors = [np.ones(len(lengths)), *lengths.T.astype(float)]
    return np.stack([a * b for a, b in combinations_with_replacement(factors, 2)], axis=1)


def coefficients(name: str, sides: int) -> np.ndarray:
    """Fitted to one more count than there are terms, which shows that the fit is exact."""
    probes = np.random.default_rng(0).integers(8, 256, (1 + 3 * sides, sides))
    counts = []
    with torch.device("meta"):
        model = MODELS[name]().eval()
        for lengths in probes.tolist():
            inputs = {"input_ids": torch.zeros(1, lengths[0], dtype=torch.long)}
            if sides == 2:
                inputs["decoder_input_ids"] = torch.zeros(1, lengths[1], dtype=torch.long)
            with FlopCounterMode(display=False) as counter:
                model(**inputs)
            counts.append(counter.get_total_flops())
    fitted = np.linalg.lstsq(terms(probes), np.array(counts, float), rcond=None)[0]
    np.testing.assert_allclose(terms(probes) @ fitted, counts, rtol=1e-6)
    return fitted


def batch_lengths(job: Job) -> np.ndarray:
    shape = BATCHES * job.rows, len(job.medians)
    rows = np.random.default_rng(0).lognormal(np.log(job.medians), job.sigma, shape)
    rows = rows.round().clip(3, job.limit).astype(int)
    return (np.sort(rows, 0) if job.is_sorted else rows).reshape(BATCHES, job.rows, -1).max(1)


def main() -> int:
    fits, ratios = {}, []
    print("| Job | Model | Rows | Median tokens | Exact shapes | Buckets | Arithmetic |")
    print("|---|---|---|---|---|---|---|")
    for name, job in JOBS.items():
        if job.model not in fits:
            fits[job.model] = coefficients(job.model, len(job.medians))
        exact = batch_lengths(job)
        padded = np.vectorize(lambda length: bucket(int(length)))(exact)
        flops = [(terms(it) @ fits[job.model]).sum() for it in (exact, padded)]
        ratios.append(flops[1] / flops[0])
        shapes = [len(np.unique(it, axis=0)) for it in (exact, padded)]
        cells = name, job.model, job.rows, " and ".join(map(str, job.medians)), *shapes
        print("|", " | ".join(map(str, cells)), f"| {ratios[-1]:.2f} |")
    print("\n| Selected rows | Exact shapes | Buckets | Arithmetic |\n|---|---|---|---|")
    for name, (tokens, share) in SELECTIONS.items():
        random = np.random.default_rng(0)
        exact = random.binomial(random.integers(tokens // 2, tokens, 100), share)
        padded = rows_multiplied(exact, tokens)
        ratios.append(padded.sum() / exact.sum())
        print(f"| {name} | {len(set(exact))} | {len(set(padded))} | {ratios[-1]:.2f} |")
    print(f"\nThe most is {max(ratios):.2f}, and the target {TARGET}.")
    return int(max(ratios) > TARGET)


if __name__ == "__main__":
    sys.exit(main())
