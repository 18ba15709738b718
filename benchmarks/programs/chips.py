"""The chips that are compared, and their platforms."""

CHIPS = {"h100": "cuda", "v5e": "tpu", "v6e": "tpu"}
