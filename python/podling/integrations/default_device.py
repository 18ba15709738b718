"""Where a library would look for a GPU, it finds xla, by the rules of `opt_in`."""

import logging
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from podling.integrations.import_hooks import patch
from podling.runtime import device_module, devices, ranks

_SHARE_FOR_WEIGHTS = 0.9  # of a device's free memory


def _takes_xla() -> bool:
    # Transformers' own answer, which `opt_in` narrows, also heeds USE_TORCH_XLA=0.
    return bool(sys.modules["transformers.utils.import_utils"].is_torch_xla_available())


def _named(device: Any) -> Any:
    """To these libraries a number is a GPU."""
    return f"xla:{devices.index_of(device)}" if isinstance(device, int) and device >= 0 else device


@patch("transformers.pipelines.base", "Pipeline.__init__")
def _place_pipeline(original: Any, pipeline: Any, *arguments: Any, **options: Any) -> None:
    model = arguments[0] if arguments else options.get("model")
    if getattr(model, "hf_device_map", None) is None and _takes_xla():
        given = options.get("device")
        own = model.device if model is not None and model.device.type == "xla" else None
        options["device"] = (own or devices.device()) if given is None else _named(given)
    original(pipeline, *arguments, **options)


def _is_not_about_gpus(record: logging.LogRecord) -> bool:
    return "is not available, available devices are" not in record.getMessage()


@patch("transformers.integrations.accelerate", "_get_device_map")
def _map_model(
    original: Callable[..., dict[str, Any]],
    model: torch.nn.Module,
    device_map: Any,
    max_memory: Any,
    *arguments: Any,
    **options: Any,
) -> dict[str, Any]:
    if not _takes_xla():
        return original(model, device_map, max_memory, *arguments, **options)
    if isinstance(device_map, str):
        # Each hop between devices goes through the host and ends a program, so there are fewest.
        device_map, own = "sequential", device_module.current_device()
        if max_memory is None:
            usable = [own] if ranks.replicated() else range(devices.device_count())
            max_memory = {
                index: int(_SHARE_FOR_WEIGHTS * device_module.mem_get_info(index)[0])
                for index in usable
            }
            if sum(it.nbytes for it in model.parameters()) <= max_memory[own]:
                device_map = {"": own}
            max_memory["cpu"] = import_module("psutil").virtual_memory().available
    log = logging.getLogger("accelerate.utils.modeling")
    log.addFilter(_is_not_about_gpus)
    try:
        found = original(model, device_map, max_memory, *arguments, **options)
    finally:
        log.removeFilter(_is_not_about_gpus)
    return {name: _named(device) for name, device in found.items()}


@patch("sentence_transformers.base.model", "BaseModel.get_device_name")
def _place_encoder(original: Callable[[Any], str], model: Any) -> str:
    is_sparse = any(it.__name__ == "SparseEncoder" for it in type(model).__mro__)
    return str(devices.device()) if _takes_xla() and not is_sparse else original(model)
