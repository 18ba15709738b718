"""Says once that a TPU multiplies float32 slowly, as PyTorch's defaults ask it to."""

import torch

from podling import _engine


class PrecisionWarning(UserWarning):
    """Large float32 products run at full precision, which on a TPU is several times slower."""


def slow_products(recipe: _engine.Recipe) -> str | None:
    is_slow = recipe.has_slow_products and _engine.target().platform == "tpu"
    if not is_slow or torch.backends.cuda.matmul.fp32_precision == "tf32":
        return None
    return (
        "multiplies float32 in full precision, which is PyTorch's default and takes a TPU six "
        'bfloat16 passes. To trade precision for speed, use torch.autocast("xla"), or call '
        'torch.set_float32_matmul_precision with "medium" for one pass or "high" for three.'
    )
