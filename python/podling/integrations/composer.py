"""On a host with a GPU, Composer would autocast "cuda", whichever device it trains on."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from podling import _engine
from podling.integrations.import_hooks import patch

_DTYPES = {"amp_bf16": torch.bfloat16, "amp_fp16": torch.float16}


@patch("composer.core.precision", "get_precision_context")
@contextlib.contextmanager
def _autocast(original: Any, precision: Any, *arguments: Any, **options: Any) -> Iterator[None]:
    dtype = _DTYPES.get(sys.modules["composer.core.precision"].Precision(precision).value)
    is_due = dtype and _engine.started()
    with (
        original(precision, *arguments, **options),
        torch.autocast("xla", dtype) if is_due else contextlib.nullcontext(),
    ):
        yield
