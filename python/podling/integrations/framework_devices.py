"""Keeps Hugging Face's libraries on the device that they would use without Podling, unless xla
is wanted."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from podling.integrations import opt_in
from podling.integrations.import_hooks import on_import, wrap
from podling.runtime import ranks


def _loading_library() -> FrameType | None:
    """The caller of a wrapped function, if that is a library's module while it is imported."""
    caller = sys._getframe()
    while caller.f_back and opt_in.package_of(caller) == "podling":
        caller = caller.f_back
    return caller if caller.f_code.co_name == "<module>" and opt_in.is_library(caller) else None


def offer_xla_if_wanted(module: Any) -> None:
    # Modules ask as they load, to import what they may need: the user can still ask after that.
    def is_available(original: Callable[..., bool], *arguments: Any, **options: Any) -> bool:
        is_offered = opt_in.is_wanted() or _loading_library() is not None
        return is_offered and original(*arguments, **options)

    wrap(module, "is_torch_xla_available", is_available)


class _WhileWanted:
    def __bool__(self) -> bool:
        return opt_in.is_wanted()


def keep_pipelines_off_xla(module: Any) -> None:
    # With its XLA_AVAILABLE set, a Diffusers pipeline keeps timesteps on the CPU, even for CUDA.
    def defer(pipeline: Any) -> None:
        if getattr(pipeline, "XLA_AVAILABLE", False):
            pipeline.XLA_AVAILABLE = _WhileWanted()

    def is_available(original: Callable[[], bool]) -> bool:
        if caller := _loading_library():
            on_import(caller.f_globals["__name__"], defer)
        return original()

    wrap(module, "is_torch_xla_available", is_available)


class _State:
    """Accelerate has a state for each thread wherever torch_xla imports, for replicas in threads.
    On other devices all threads must see one."""

    def __init__(self, for_each_thread: Any) -> None:
        self._for_each_thread, self._shared = for_each_thread, dict[str, Any]()

    def __get__(self, instance: Any, owner: Any = None) -> dict[str, Any]:
        is_shared = self._shared or not opt_in.is_wanted()
        return self._shared if is_shared else self._for_each_thread.__get__(instance, owner)


def mend_accelerate_state(module: Any) -> None:
    def choose(original: Any, state: Any, cpu: bool = False, *rest: Any, **options: Any) -> Any:
        # Once torch_xla can be imported, Accelerate picks it even when it is asked for the CPU.
        is_available = module.is_torch_xla_available
        if cpu:
            module.is_torch_xla_available = lambda: False
        try:
            return original(state, cpu, *rest, **options)
        finally:
            module.is_torch_xla_available = is_available

    def start(original: Any, state: Any, *arguments: Any, **options: Any) -> None:
        # It reads LOCAL_RANK, which is not set without a launcher, and is one for all threads.
        is_new = not state._shared_state
        original(state, *arguments, **options)
        if is_new and state.backend == "xla":
            state.local_process_index = ranks.local_ordinal()

    wrap(module.PartialState, "_prepare_backend", choose)
    wrap(module.PartialState, "__init__", start)
    for kind in (module.PartialState, module.AcceleratorState, module.GradientState):
        if not isinstance(state := vars(kind)["_shared_state"], dict):
            kind._shared_state = _State(state)
