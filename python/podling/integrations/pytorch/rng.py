"""PyTorch's seeding reaches xla, and replicas that are threads draw from their own generators."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from podling import _engine
from podling.distributed import thread_generators
from podling.distributed.thread_generators import own
from podling.integrations.import_hooks import patch
from podling.runtime.devices import devices as xla_devices


@patch("torch.random", "_seed_custom_device")
def _seed_xla(original: Callable[[int], None], seed: int) -> None:
    # torch.manual_seed and torch.seed call this for the one backend that is built out of tree.
    original(seed)
    _engine.seed_all(int(seed) % 2**64)
    thread_generators.seed_other_threads(seed)


@patch("torch.random", "fork_rng")
def _fork_rng(original: Callable[..., Any], devices: Any = None, *args: Any, **kwargs: Any) -> Any:
    # It defaults to PyTorch's accelerator, which xla cannot be.
    named = kwargs.get("device_type") or len(args) > 3
    if not named and _engine.started() and not torch.cuda.is_initialized():
        kwargs["device_type"] = "xla"
        devices = xla_devices() if devices is None else devices
    return original(devices, *args, **kwargs)


class _Current:
    def __getattr__(self, name: str) -> Any:
        return getattr(own.generator, name)


def _draw(kernel: Any, position: int, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
    if position < len(args):
        args = (*args[:position], args[position] or own.generator, *args[position + 1 :])
    else:
        kwargs["generator"] = kwargs.get("generator") or own.generator
    return kernel.call_boxed(keys, *args, **kwargs)


@functools.cache  # which keeps the kernels registered
def _use_thread_generators() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    on_cpu = set(torch._C._dispatch_get_registrations_for_dispatch_key("CPU"))
    for schema in torch._C._jit_get_all_schemas():
        names = [argument.name for argument in schema.arguments]
        op = f"{schema.name}.{schema.overload_name}".rstrip(".")
        if op in on_cpu and op.startswith("aten::") and "generator" in names:
            kernel = torch.library.get_kernel(op, "CPU")
            draw = functools.partial(_draw, kernel, names.index("generator"))
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that a kernel is replaced
                library.impl(op, draw, "CPU", with_keyset=True)

    torch.random.default_generator = _Current()  # type: ignore[attr-defined, assignment]
    lookup = torch.__getattr__  # type: ignore[attr-defined]
    del torch.default_generator
    torch.__getattr__ = lambda name: (  # type: ignore[attr-defined, method-assign]
        own.generator if name == "default_generator" else lookup(name)
    )
    return library


thread_generators.installers.append(_use_thread_generators)
