"""With its XLA_AVAILABLE set, a Diffusers pipeline keeps timesteps on the CPU, even for CUDA."""

from collections.abc import Callable
from typing import Any

from podling.integrations import opt_in
from podling.integrations.import_hooks import on_import, patch


class _WhileWanted:
    def __bool__(self) -> bool:
        return opt_in.is_wanted()


def _defer(pipeline: Any) -> None:
    if getattr(pipeline, "XLA_AVAILABLE", False):
        pipeline.XLA_AVAILABLE = _WhileWanted()


@patch("diffusers.utils.import_utils", "is_torch_xla_available")
def _is_available(original: Callable[[], bool]) -> bool:
    if caller := opt_in.loading_library():
        on_import(caller.f_globals["__name__"], _defer)
    return original()
