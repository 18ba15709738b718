"""A framework's precision means on xla what it means on CUDA: autocast if it is mixed, and real
16-bit weights if it is true. Left alone, they would set XLA_USE_BF16 or autocast another device."""

import contextlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch

from podling import _engine
from podling.integrations.import_hooks import wrap

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_LIGHTNING_CONVERSIONS = (
    "convert_input",
    "convert_module",
    "convert_output",
    "forward_context",
    "module_init_context",
    "tensor_init_context",
)


def keep_accelerate_from_narrowing(module: Any) -> None:
    # Its state sets the variables if it sees a TPU. Without one it acts as for any xla device.
    original = module.is_torch_xla_available

    def is_available(check_is_tpu: bool = False, check_is_gpu: bool = False) -> bool:
        return not check_is_tpu and original(check_is_gpu=check_is_gpu)

    module.is_torch_xla_available = is_available


def let_accelerate_autocast(module: Any) -> None:
    is_supported, state = module.is_bf16_available, module.PartialState

    def is_bf16_available(*arguments: Any, **options: Any) -> bool:
        return state().device.type == "xla" or is_supported(*arguments, **options)

    # Where xla is a GPU, it would autocast "cuda".
    def autocast(original: Any, native_amp: bool = False, autocast_kwargs: Any = None) -> Any:
        dtype = _DTYPES.get(module.AcceleratorState().mixed_precision)
        if not (native_amp and dtype and state().device.type == "xla"):
            return original(native_amp, autocast_kwargs)
        options = autocast_kwargs.to_kwargs() if autocast_kwargs else {}
        return torch.autocast("xla", dtype, **options)

    module.is_bf16_available = is_bf16_available
    wrap(module, "get_mixed_precision_context_manager", autocast)


def launch_accelerate_with_autocast(module: Any) -> None:
    def prepare(original: Any, args: Any, given: dict[str, str], *rest: Any, **options: Any) -> Any:
        args, variables = original(args, dict(given), *rest, **options)
        variables = {k: v for k, v in variables.items() if k not in _VARIABLES}
        if args.mixed_precision == "bf16":
            variables["ACCELERATE_MIXED_PRECISION"] = "bf16"
        return args, given | variables

    wrap(module, "prepare_tpu", prepare)


def let_composer_autocast(module: Any) -> None:
    # On a host with a GPU it autocasts "cuda", whichever device it trains on.
    @contextlib.contextmanager
    def context(original: Any, precision: Any, *arguments: Any, **options: Any) -> Iterator[None]:
        dtype = _DTYPES.get(module.Precision(precision).value.removeprefix("amp_"))
        is_due = dtype and _engine.started()
        with (
            original(precision, *arguments, **options),
            torch.autocast("xla", dtype) if is_due else contextlib.nullcontext(),
        ):
            yield

    wrap(module, "get_precision_context", context)


def convert_in_lightning(module: Any) -> None:
    # Its plugin for XLA only sets a variable, so those for other devices do the work.
    def start(original: Any, plugin: Any, precision: str = "32-true") -> None:
        if precision not in ("16-true", "bf16-true", "bf16-mixed"):
            return original(plugin, precision)
        original(plugin, "32-true")
        plugins = import_module(module.__package__)
        if precision == "bf16-mixed":
            usual = plugins.MixedPrecision(precision, "xla")
        else:
            usual = plugins.HalfPrecision(precision)
        plugin.precision = precision
        plugin._desired_dtype = torch.float16 if precision == "16-true" else torch.bfloat16
        for name in _LIGHTNING_CONVERSIONS:
            setattr(plugin, name, getattr(usual, name))

    wrap(module.XLAPrecision, "__init__", start)
