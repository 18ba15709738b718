"""What a script for CUDA calls either reaches xla, or says what to write."""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch

from podling import _engine
from podling.integrations import opt_in
from podling.integrations.import_hooks import patch
from podling.runtime import device_module
from podling.runtime.devices import index_of, is_xla

_ACCELERATOR: dict[str, Callable[..., Any]] = {
    "current_accelerator": lambda check_available=False: torch.device("xla"),
    "current_device_index": device_module.current_device,
    "set_device_index": device_module.set_device,
    "get_memory_info": device_module.mem_get_info,
}
_ACCELERATOR |= {
    name: getattr(device_module, name)
    for name in (
        "current_stream",
        "device_count",
        "empty_cache",
        "is_available",
        "max_memory_allocated",
        "max_memory_reserved",
        "memory_allocated",
        "memory_reserved",
        "memory_stats",
        "reset_peak_memory_stats",
        "set_stream",
        "synchronize",
    )
}


def _ask_xla(answer: Callable[..., Any], original: Any, *arguments: Any, **options: Any) -> Any:
    """PyTorch and libraries go on to its C++, where xla can be no accelerator. So only the user's
    own code is told of it."""
    is_asked = not torch.compiler.is_compiling() and not opt_in.is_library(sys._getframe(2))
    if is_asked and opt_in.replaces_gpu():
        return answer(*arguments, **options)
    return original(*arguments, **options)


for _name, _answer in _ACCELERATOR.items():
    patch("torch.accelerator", _name, everywhere=False)(functools.partial(_ask_xla, _answer))


@patch("torch.cuda", "_lazy_init", everywhere=False)
def _start_cuda(original: Callable[[], None]) -> None:
    try:
        original()
    except (AssertionError, RuntimeError) as error:
        if not opt_in.replaces_gpu():
            raise
        raise type(error)(
            'this process has no CUDA device. Write .to("xla") for .cuda(), "xla" for "cuda" or '
            f"a bare index, and torch.xla for torch.cuda. PyTorch says: {error}"
        ) from None


@patch("torch.cuda.amp.common", "amp_definitely_not_available", everywhere=False)
def _has_no_cuda_to_autocast(original: Callable[[], bool]) -> bool:
    """PyTorch takes an installed torch_xla for a GPU. That suits GradScaler, which follows its
    tensors, but autocast would silently do nothing."""
    if torch.compiler.is_compiling() or not isinstance(
        sys._getframe(2).f_locals.get("self"), torch.autocast
    ):
        return original()
    if opt_in.replaces_gpu() or (_engine.started() and not torch.cuda.is_initialized()):
        warnings.warn(
            'autocast for "cuda" does nothing to xla tensors. Write torch.autocast("xla").',
            stacklevel=4,
        )
    return not torch.cuda.is_available()


@patch("torch.nn.parallel", "DistributedDataParallel.__init__")
def _name_own_device(
    original: Callable[..., None],
    ddp: Any,
    module: torch.nn.Module,
    device_ids: Any = None,
    output_device: Any = None,
    *arguments: Any,
    **options: Any,
) -> None:
    # It would take xla:LOCAL_RANK for another device than its inputs', and ask CUDA for a stream.
    if device_ids and any(map(is_xla, module.parameters())):
        device_ids = [index_of(it) for it in device_ids]
        output_device = None if output_device is None else index_of(output_device)
    original(ddp, module, device_ids, output_device, *arguments, **options)
