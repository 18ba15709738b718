"""Connects Podling to PyTorch and other libraries. No other package patches them.

Importing a library's file registers its patches, which docs/internals/patches.md lists.
"""

from podling.integrations import (  # noqa: F401
    accelerate,
    composer,
    default_device,
    diffusers,
    generation,
    jax,
    lightning,
    pytorch,
    sentence_transformers,
    transformers,
    transformers_batches,
    trl,
)
