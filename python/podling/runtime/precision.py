"""Says once that a TPU multiplies float32 slowly, as PyTorch's defaults ask it to."""

import contextlib
import warnings
from collections.abc import Iterator

import torch

from podling import _engine
from podling.job import compiles

_has_warned = False


class PrecisionWarning(UserWarning):
    """Large float32 products run at full precision, which on a TPU is several times slower."""


@contextlib.contextmanager
def warn_of_slow_products(recipe: _engine.Recipe) -> Iterator[None]:
    global _has_warned
    yield
    if _has_warned or not recipe.has_slow_products or _engine.target().platform != "tpu":
        return
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        _has_warned = True
        warnings.warn(
            f"the step of {compiles.line_of(recipe.number)} multiplies float32 in full precision, "
            "which is PyTorch's default and takes a TPU six bfloat16 passes. To trade precision "
            'for speed, use torch.autocast("xla"), or call torch.set_float32_matmul_precision with '
            '"medium" for one pass or "high" for three.',
            PrecisionWarning,
            stacklevel=1,
        )
