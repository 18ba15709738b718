"""Compare the temporary memory of attention at 4,096 tokens with that of its plain form.

The figures are the CPU compiler's own analysis of each program, so they do not vary between runs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import torch_xla
from podling import _engine
from podling.runtime import plugins

TOKENS, HEADS, FEATURES, TARGET = 4096, 2, 64, 0.25

CASES: dict[str, Callable[[], dict[str, Any]]] = {
    "no mask": dict,
    "causal": lambda: {"is_causal": True},
    "boolean mask": lambda: {"attn_mask": (torch.rand(TOKENS, TOKENS) < 0.9).to("xla")},
    "dropout": lambda: {"dropout_p": 0.1},
    "causal, shared keys, bfloat16": lambda: {"is_causal": True, "enable_gqa": True},
}


def program(case: str, backward: bool) -> str:
    dtype = torch.bfloat16 if "bfloat16" in case else torch.float32
    key_heads = 1 if "shared" in case else HEADS
    operands = [
        torch.randn(1, heads, TOKENS, FEATURES).to("xla", dtype).requires_grad_(backward)
        for heads in (HEADS, key_heads, key_heads)
    ]
    _engine.start_keeping_modules()
    query, key, value = operands
    output = scaled_dot_product_attention(query, key, value, **CASES[case]())
    if backward:
        output.backward(torch.randn(output.shape).to("xla", dtype))
    output = output.detach()
    torch_xla.sync(wait=True)
    (module,) = _engine.stop_keeping_modules()
    return module


def programs(case: str, backward: bool) -> tuple[str, str]:
    """In blocks, and plain."""
    in_blocks = program(case, backward)
    with sdpa_kernel(SDPBackend.MATH):
        return in_blocks, program(case, backward)


def main() -> None:
    compiler = _engine.OfflineCompiler(plugins._find_plugin()[0], None, {})
    options = _engine.CompileOptions([0], False, False).serialize()
    print("| Attention | Pass | In blocks (MiB) | Plain (MiB) | Ratio |\n|---|---|---|---|---|")
    ratios = []
    for case in CASES:
        for backward in (False, True):
            ours, plain = (
                compiler.compile(module, options)["temporary_bytes"] / 2**20
                for module in programs(case, backward)
            )
            ratios.append(ours / plain)
            passes = "both" if backward else "forward"
            print(f"| {case} | {passes} | {ours:.0f} | {plain:.0f} | {ratios[-1]:.2f} |")
    verdict = "holds" if max(ratios) <= TARGET else "MISSED"
    print(f"At most {TARGET} of the plain form's temporary memory: {verdict}")


if __name__ == "__main__":
    main()
